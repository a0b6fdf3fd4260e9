"""SGLang: its records, flags, rules, command line and HTTP routes."""
