"""Programs that run in SGLang's interpreter."""
