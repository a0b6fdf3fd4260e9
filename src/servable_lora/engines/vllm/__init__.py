"""vLLM: its recorded behaviour, flags, rules, command line, HTTP routes and known errors."""
