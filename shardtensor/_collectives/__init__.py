"""The two collectives that the library runs. They move bytes and objects, and know nothing of layouts."""
