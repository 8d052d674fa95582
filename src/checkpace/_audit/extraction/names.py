"""Recognize the names of models, accelerators, engines and storage, and spelt-out counts."""

import re

_COUNT_WORDS = {"single": 1, "dual": 2, "twice": 2, "thrice": 3, "sixteen": 16, "twenty": 20} | {
    word: count
    for count, word in enumerate(
        ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"), 1
    )
}
QUANTITY = rf"\d{{1,3}}(?:,\d{{3}}){{1,2}}|\d{{1,6}}|{'|'.join(sorted(_COUNT_WORDS, reverse=True))}"

_MODEL_FAMILIES = (
    r"(?:code|tiny|meta-)?llama|qwen|qwq|mi[sx]tral|deepseek|gemma|falcon|bloom|kimi|minimax"
    r"|nemotron|olmo|pythia|granite|starcoder|vicuna|baichuan|internlm|smollm|chatglm|roberta"
    r"|resnet|whisper|sdxl|stable[ -]diffusion|dbrx|grok|hunyuan|llava|nanogpt|gpt(?!q)|dlrm"
    r"|(?-i:GLM|BERT|OPT|FLUX|Flux|Phi|T5|ViT|MPT|Wan|Yi)"
    r"|(?:glm|bert|opt|flux|phi|t5)(?=[-.]\d|-[bl]a)"
)
_SIZE = r"\d{1,4}(?:\.\d{1,2})?(?:x\d{1,3})?[bmt](?![a-z\d])"
_VARIANT = r"[vr]?\d(?:\.\d)?(?![\w.%]|\s?(?:[kmgt]i?b|s|x|sec\w{0,4})\b)"
# Any other name counts when a size follows it: "Zephyr 7B", but not "Loading 7B".
_PROPER_NAME = (
    r"(?-i:(?!(?:The|For|With|Our|All|And|Each|This|From|Over|Under|Only|Both|Even|Model|Size|Total"
    r"|Param\w{0,6}|Load|Save|Restore|About|Dense|[A-Z]\d{2,3}|\w{2,9}ing) )"
    r"[A-Z][A-Za-z\d.]{2,20}(?<!\.))"
)
# This matches a known family with its variant and size, or any name with a size.
MODEL = re.compile(
    rf"(?<![a-z\d])(?:(?:{_MODEL_FAMILIES})(?![a-z]|\.cpp|-?index|-ai|-like|-shaped|-style)(?:\d"
    rf"|[-_.][a-z\d]{{1,12}}){{0,9}}"
    rf"(?: {_VARIANT})?(?:(?: (?-i:[A-Z][a-z]{{1,9}}))? {_SIZE})?"
    rf"|(?:[a-z][a-z\d.]{{2,20}}(?:-[a-z\d.]{{1,12}}){{0,3}}-"
    rf"|{_PROPER_NAME} (?=[\d.x]{{1,9}}(?-i:[BMT])))"
    rf"{_SIZE}(?:(?<![mt])(?! tok)|(?= param)))",
    re.IGNORECASE,
)

_GPUS = (
    r"G?[BH][1-3]00|[AH]800|H20|A100|A10G?|A[345]0|L40S?|L[24]0?|T4|[VP]100|GB10|A[456]000"
    r"|RTX[ -]?(?:PRO )?A?\d{4}(?: ?Ti)?|MI\d{3}[AX]?|TPU[ -]?v\d[ep]?|Gaudi ?\d?|Trainium ?\d?"
    r"|Ascend ?910[A-C]?|910[BC]|DGX Spark|(?-i:M[1-5] (?:Pro|Max|Ultra))|[345]090"
)
ACCELERATOR = re.compile(rf"(?:(?<![a-z\d.])|(?<=\dx))(?:{_GPUS})(?=s?\b|x\d|_)", re.IGNORECASE)
# This matches the instance types of AWS, Azure and Google Cloud.
INSTANCE = re.compile(
    r"\b(?:[a-z]{1,3}\d[a-z-]{0,5}\.(?:\d{0,2}x?large|metal)|Standard_N\w{2,20}"
    r"|[a-z]\d[a-z]?-(?:standard|high|ultra|mega)[a-z]{0,3}-\d{1,3}g?"
    r"|[Aa][34][ -](?i:mega|ultra|high))\b"
)
CPU = re.compile(r"\b(?:Xeon|EPYC|Ryzen|Threadripper|Graviton|Core i\d|i[579]-\d{4,5}|MacBook)")

_ENGINES = (
    r"vLLM|SGLang|TensorRT(?:-LLM)?|TRT-?LLM|TGI|llama\.cpp|Ollama|LMDeploy|Triton|(?:Py)?Torch"
    r"|(?-i:Lightning|Transformers|Accelerate|Diffusers)|DeepSpeed|Megatron|NeMo|JAX|Orbax|MaxText"
    r"|TensorFlow|FSDP2?|DCP|TorchTitan|ComfyUI|MLX|veRL|ONNX ?Runtime|Keras|Flax"
    r"|Colossal-?AI|Axolotl"
)
ENGINE = re.compile(rf"(?<![\w/-])(?:{_ENGINES})(?![a-z\d_])", re.IGNORECASE)
LOADER = re.compile(
    r"\b(?:(?:fast)?safetensors|tensorizer|model streamer|criu|cuda-checkpoint|transformers"
    r"|torch[.-](?:save|load)|gcsfs|fsspec|s3fs|mmap|pickle)\b",
    re.IGNORECASE,
)

_STORAGES = {
    "one NVMe drive": r"(?:single|one|1x)\s(?:(?!with|and|gpu)[\w.]{1,8}\s){0,3}nvme",
    "NVMe": r"nvme",
    "SATA SSD": r"sata(?:\sssds?)?",
    "SSD": r"(?<!nvme\s)(?<!gp3\s)ssds?",
    "HDD": r"hdds?|hard\s(?:disk|drive)s?|spinning\sdisks?",
    "a named drive": r"(?:samsung|micron|kioxia|solidigm|optane)\s\w{0,3}\d\w{1,6}",
    "S3": r"s3|minio|cloudflare\sr2|tigris",
    "GCS": r"gcs|google\scloud\sstorage|gs(?=://)|(?:cloud\s)?storage\sbucket",
    "Azure storage": r"azure\s(?:blob|files)|blob\sstorage",
    "a vendor's object storage": r"(?-i:(?!The|In|On)[A-Z]\w{1,20}\sObject\sStorage)",
    "Lustre": r"lustre|fsx",
    "NFS": r"nfs|nas|efs|filestore",
    "tmpfs": r"tmpfs|ram\s?(?:disk|fs)|dev/shm"
    r"|(?:held|kept|stored|restored)\s(?:in|from)\s(?:host\s|cpu\s)?(?:d?ram|memory)",
    "EBS gp3": r"gp3",
    "EBS io2": r"io2",
    "EBS": r"ebs|gp2|io1",
    "persistent disk": r"hyperdisk|persistent\sdisk|pd-(?:ssd|balanced)",
    "a local file system": r"ext4|xfs|zfs|btrfs|apfs",
    **{name: name for name in ("GPFS", "Weka", "BeeGFS", "JuiceFS", "HDFS", "3FS", "DAOS")},
    **{name: name for name in ("FlashBlade", "Alluxio", "Parallelstore", "NetApp", "DDN", "CPFS")},
    "Ceph": r"ceph(?:fs)?",
    "VAST": r"(?-i:VAST)",
}
_STORAGE_NAMES = list(_STORAGES)
# Each kind of storage is one group, so that a match tells which it was.
STORAGE = re.compile(rf"\b(?:{'|'.join(f'({kind})' for kind in _STORAGES.values())})\b", re.I)

# A publisher's or a maker's prefix, or a suffix like "-Instruct", does not make another name.
_DECORATION = re.compile(r"^.{0,60}/|^meta-|[-_ ](?:instruct|chat|hf|it)\b|^nvidia |^amd ")


def words(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches from the start of a word, in either case."""
    return re.compile(rf"(?<![a-z])(?:{pattern})", re.IGNORECASE)


def quantity(match: re.Match[str]) -> int:
    """Return the number in whichever of a match's `QUANTITY` groups took part."""
    text = next(filter(None, match.groups()))
    if text[0].isdigit():
        return int(text.replace(",", ""))
    return _COUNT_WORDS.get(text.lower(), 0)


def model_in(text: str) -> str | None:
    match = MODEL.search(text)
    return match[0] if match else None


def bare_accelerator(name: str) -> str:
    """Return "H100" for "8x NVIDIA H100 80GB", and an unknown name as it is."""
    match = ACCELERATOR.search(name)
    return match[0] if match else name


def storage_name(match: re.Match[str]) -> str:
    """Return the usual name of what `STORAGE` matched."""
    return _STORAGE_NAMES[(match.lastindex or 1) - 1]


def canonical(name: str) -> str:
    """Return a key that is equal for two spellings of one name."""
    return re.sub(r"[\W_]", "", _DECORATION.sub("", name.lower())) or name
