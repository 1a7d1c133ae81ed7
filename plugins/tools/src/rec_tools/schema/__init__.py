"""`rec schema`: the JSON Schema of jobs, for editors."""
