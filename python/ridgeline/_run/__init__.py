"""What `ridgeline run` does inside the processes of a program."""
