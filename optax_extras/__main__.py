"""`python -m optax_extras` runs the demo."""

from optax_extras._demo.cli import main

if __name__ == "__main__":
    main()
