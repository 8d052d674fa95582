"""What the benchmark asks of a new process, and what each rank of that process answers."""

from msgspec import Struct


class Job(Struct, kw_only=True):
    workload: str
    engine: str | None = None
    """Without one, the process starts afresh and measures the machine's limits."""
    places: list[str] = []
    """The engine's, or each one whose limits are measured. With none it only describes."""
    own_engines: list[str] = []
    """To be imported only, so that a wrong name is found before the first run."""
    staging: str = ""
    run: int = 0
    expected: dict[str, int] | None = None
    """The digests of the state that the run before saved, if there was one."""
    saves: bool = False
    import_path: list[str] = []
    meeting: str = ""
    launched_s: float = 0.0
    """On the monotonic clock, which all of a node's processes share."""


class Facts(Struct, tag=True):
    description: str
    parameters: int
    tensors: int | None
    bytes: int
    held_bytes: int
    """By this rank."""
    training_bytes: int
    """The host memory that this rank needs before any engine's."""
    gpu: str | None
    cuda: str | None


class Started(Struct, tag=True):
    start_s: float
    step_s: float


class Limit(Struct, tag=True):
    copy_s: list[float]
    write_s: list[float]
    read_s: list[float]


class Restored(Struct, tag=True):
    load_s: float
    restore_s: float
    step_s: float
    read_bytes: int | None
    """From the device or the network, as the kernel counts them."""
    differed: list[str]


class Timed(Struct):
    blocked_s: float
    durable_s: float
    busy_s: float
    """The steps from the save's return through the one in which it became durable."""
    quiet_s: float
    """As many steps, at the pace of those before and after."""
    throttled: int


class Saved(Struct, tag=True):
    first: Timed
    timed: Timed
    digests: dict[str, int]
    """They stay with their own rank."""
    configuration: str | None


class Failed(Struct, tag=True):
    message: str
    at_s: float
    bad_input: bool = False


class Sync(Struct, tag=True):
    """Asks the benchmark's own process, where each call need not wait for the training's GIL.

    The reply is an error's text, or empty.
    """

    folder: str


Answer = Facts | Started | Limit | Restored | Saved | Failed
