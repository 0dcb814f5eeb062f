"""The guard: it stops the job at each system call that names a file, a program or a host."""
