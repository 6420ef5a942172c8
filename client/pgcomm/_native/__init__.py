"""The compiled core. `src` is C that knows nothing of Python, and `binding` makes it the module `core`."""
