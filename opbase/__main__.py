"""`python -m opbase`."""

from opbase.cli.main import main

if __name__ == "__main__":
    main()
