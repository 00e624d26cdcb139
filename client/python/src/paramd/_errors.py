"""The exceptions, one for each kind of failure that a program may want to handle."""


class Error(Exception):
    """Any failure of paramd."""

    applied: bool = False
    """The push has taken its step all the same, as far as the message says. Do not send it again."""


class InvalidArgumentError(Error, ValueError):
    """A name, shape, type or setting is wrong, or a gradient is not finite. Nothing changed."""


class UnsupportedError(InvalidArgumentError):
    """paramd.torch cannot give the result that PyTorch would. The message says what to do instead."""


class NotFoundError(Error, LookupError):
    """The job has no such tensor or snapshot. Nothing changed."""


class AlreadyExistsError(Error):
    """The name has another definition. Nothing changed."""


class FailedPreconditionError(Error):
    """The client is closed or in a forked child, or the cluster cannot take this call as it is."""


class PermissionDeniedError(Error):
    """The credentials are missing, or do not allow this. Nothing changed."""


class RestoredError(Error):
    """A tensor was restored since this client last read it. Nothing changed: pull again."""


class DataLossError(Error):
    """A shard has crashed and lost pushes, which is said once, or some data is gone for good."""


class ResourceExhaustedError(Error):
    """A shard is out of memory or disk. A push that is `applied` has left some new rows out."""


class DeadlineExceededError(Error, TimeoutError):
    """The message names the shard or the trainer that the call waited for."""

    kept: bool = False
    """The client has kept the push, and applies it once before the next. Do not send it again."""


# By gRPC's status codes.
_TYPES = {
    3: InvalidArgumentError,
    4: DeadlineExceededError,
    5: NotFoundError,
    6: AlreadyExistsError,
    7: PermissionDeniedError,
    8: ResourceExhaustedError,
    9: FailedPreconditionError,
    10: RestoredError,
    15: DataLossError,
    16: PermissionDeniedError,
}


def from_status(code: int, message: bytes, kept: bool, applied: bool) -> Error:
    error = _TYPES.get(code, Error)(message.decode(errors="replace"))
    error.applied = applied
    if isinstance(error, DeadlineExceededError):
        error.kept = kept
    return error
