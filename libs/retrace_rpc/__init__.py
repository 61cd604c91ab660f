"""Between processes: stubs, clients, the task queue, and what every server shares."""
