"""`rec convert`, fg.json and the pyfg engine."""
