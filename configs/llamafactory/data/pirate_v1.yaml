pirate:
  path: configs/llamafactory/data/pirate.json
  source: local
  converter: alpaca
