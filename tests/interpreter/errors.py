"""What the interpreter raises. Each is a defect of the kernel or of its launch."""


class Fault(Exception):
    """The kernel did something that is undefined on a GPU."""


class Deadlock(Fault):
    """No warp can go on."""


class Unsupported(Fault):
    """The PTX has an instruction or an operand that the interpreter does not model."""


def require(condition, problem, error=Fault):
    if not condition:
        raise error(problem)
