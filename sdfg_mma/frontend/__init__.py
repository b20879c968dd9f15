"""DaCe's Python frontend, held to NumPy's meaning. It subclasses DaCe's, which stays as it is for everybody else."""
