"""The trainer: its service, its list of runs, and the job that does one."""
