"""``plan``, ``verify``, ``trace``, ``draw_layout`` and the memory meter."""
