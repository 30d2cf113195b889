"""`--vmap`: the job is traced once, and a batch of trials runs as one program."""
