def try_example(*a):
    raise NotImplementedError
