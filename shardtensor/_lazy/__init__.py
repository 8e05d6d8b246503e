"""The lazy graph: values that are computed block by block when something reads them, and often never stored."""
