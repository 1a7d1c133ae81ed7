"""An example plugin. This file imports nothing, because the hooks load it with every `rec` command."""
