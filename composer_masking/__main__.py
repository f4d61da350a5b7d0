"""``python -m composer_masking``."""

from composer_masking.cli import main

if __name__ == "__main__":
    main()
