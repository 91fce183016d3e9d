"""`python -m hardneg` is the `hardneg` command."""

from hardneg.orchestration.cli import main

if __name__ == "__main__":
    main()
