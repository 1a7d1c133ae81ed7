"""`python -m rec`, which is how torchrun starts the command."""

from rec.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
