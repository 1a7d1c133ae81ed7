class WarmStart:
    pass
