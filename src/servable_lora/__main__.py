from servable_lora.cli import app

app(prog_name="servable-lora")
