"""Starting a job, laying out its meshes, and ending it when it is stuck."""
