"""Optimizers, initializers and modes. Each is a message of proto/optimizer.proto, which checks it."""

from typing import Any, Literal

from ._errors import InvalidArgumentError

# They choose among the kernels of torch.optim, which all give the same numbers.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class _Config(dict[str, Any]):
    def __repr__(self) -> str:
        return f"{type(self).__name__}({super().__repr__()})"


class OptimizerConfig(_Config):
    """How a tensor steps. Names, arguments and defaults are those of `torch.optim`.

    Each also takes the fields of OptimizerConfig in proto/optimizer.proto, such as `maximize=True`,
    `clip_norm=1` or `lr_schedule={"cosine": {"length": 1000}}`.
    """

    arguments: dict[str, Any]
    """What it was called with, with the defaults filled in."""
    rule_arguments: frozenset[str]
    """The names of those that this kind of optimizer has."""

    def _set(self, rule: str, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        self.arguments = arguments | options
        self.rule_arguments = frozenset(arguments)
        fields = dict(arguments)
        options = {name: options[name] for name in options if name not in _KERNEL_CHOICES}
        if options.pop("differentiable", False):
            raise InvalidArgumentError(
                "a step on the cluster is not differentiable; use torch.optim for such an inner loop"
            )
        if rule.startswith("adam") and options.pop("decoupled_weight_decay", False):
            rule = "adamw"
        if "betas" in fields:
            fields["beta1"], fields["beta2"] = fields.pop("betas")
        if "lr_decay" in fields:
            self["lr_decay"] = fields.pop("lr_decay")
        self.update({rule: fields, **options})

    def replace(self, **changes: Any) -> "OptimizerConfig":
        """Returns the same optimizer with some other arguments."""
        return type(self)(**self.arguments | changes)


def _arguments(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if name not in ("self", "options")}


class SGD(OptimizerConfig):
    """Stochastic gradient descent, with or without momentum."""

    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        self._set("sgd", _arguments(locals()), options)


class Adagrad(OptimizerConfig):
    """Adagrad."""

    _rule = "adagrad"

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Any,
    ) -> None:
        self._set(self._rule, _arguments(locals()), options)


class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which halves a table's memory."""

    _rule = "rowwise_adagrad"


class Adadelta(OptimizerConfig):
    """Adadelta."""

    def __init__(
        self,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        self._set("adadelta", _arguments(locals()), options)


class Adam(OptimizerConfig):
    """Adam."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        self._set("adam", _arguments(locals()), options)


class AdamW(OptimizerConfig):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        self._set("adamw", _arguments(locals()), options)


class RMSprop(OptimizerConfig):
    """RMSprop."""

    def __init__(
        self,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        self._set("rmsprop", _arguments(locals()), options)


class Ftrl(OptimizerConfig):
    """FTRL-Proximal. What is None has the default of proto/optimizer.proto."""

    def __init__(
        self,
        lr: float | None = None,
        l1: float | None = None,
        l2: float | None = None,
        beta: float | None = None,
        initial_accumulator_value: float | None = None,
        **options: Any,
    ) -> None:
        self._set("ftrl", _arguments(locals()), options)


class Initializer(_Config):
    """A tensor's first values, such as `Initializer(xavier_uniform={}, seed=1)`."""


class Constant(Initializer):
    """Every element is `value`."""

    def __init__(self, value: float = 0) -> None:
        super().__init__(constant={"value": value})


class Uniform(Initializer):
    """Uniform in [low, high)."""

    def __init__(self, low: float = 0, high: float = 1, seed: int = 0) -> None:
        super().__init__(uniform={"low": low, "high": high}, seed=seed)


class Gaussian(Initializer):
    """Normal, with this mean and standard deviation."""

    def __init__(self, mean: float = 0, std: float = 1, seed: int = 0) -> None:
        super().__init__(gaussian={"mean": mean, "std": std}, seed=seed)


class Mode(_Config):
    """How the pushes of several trainers combine.

    Sync and Bounded also take `gather_seconds`, `dead_seconds` and `idle_seconds`.
    """


class Sync(Mode):
    """A round takes one gradient from each trainer, and is one step.

    The first round waits for `trainers`, or else for as many as the clients state. With a `quorum`, a
    round closes once it has so many gradients, and the late ones are discarded.
    """

    def __init__(
        self,
        trainers: int = 0,
        *,
        reduction: Literal["mean", "sum", "by_samples"] = "mean",
        quorum: int = 0,
        **seconds: float,
    ) -> None:
        super().__init__(
            kind="SYNC", trainers=trainers, reduction=reduction.upper(), quorum=quorum, **seconds
        )


class Bounded(Mode):
    """A trainer waits while it is more than `staleness` pushes ahead of the slowest."""

    def __init__(self, staleness: int, *, trainers: int = 0, **seconds: float) -> None:
        super().__init__(kind="BOUNDED", staleness=staleness, trainers=trainers, **seconds)


class Async(Mode):
    """Nobody waits. A gradient more than `staleness` versions behind, if given, is dropped or damped."""

    def __init__(
        self, staleness: int | None = None, *, on_stale: Literal["drop", "damp"] = "drop"
    ) -> None:
        if staleness is not None:
            super().__init__(staleness=staleness, on_stale=on_stale.upper())
