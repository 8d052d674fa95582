"""A pod as kubectl lists it, and a job as sacct --json does."""


def at(minute):
    return f"2026-01-01T{minute // 60:02}:{minute % 60:02}:00Z"


def period(start, end, code=0, reason="Error"):
    if end is None:
        return {"running": {"startedAt": at(start)}}
    times = {"startedAt": at(start), "finishedAt": at(end)}
    return {"terminated": times | {"exitCode": code, "reason": reason}}


def pod(name, start, end, code=0, disruption=None, job="train", **status):
    conditions = [{"type": "DisruptionTarget", "status": "True", "reason": disruption}]
    trainer = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "8"}}}
    return {
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"job-name": job, "team": "vision"}},
        "spec": {"nodeName": f"node-{name}", "containers": [{"name": "proxy"}, trainer]},
        "status": {
            "conditions": conditions if disruption else [],
            "containerStatuses": [
                {"name": "proxy", "state": period(start, end, 1)},
                {"name": "main", "state": period(start, end, code), **status},
            ],
        },
    }


def job(state="NODE_FAIL", start=1767225600, number=lambda value: value):
    allocated = [
        {"type": "gres", "name": "gpu:h100", "count": 4},
        {"type": "gres", "name": "gpu", "count": 4},
        {"type": "node", "name": "", "count": 1},
    ]
    return {
        "job_id": 1,
        "state": {"current": state},
        "time": {"start": number(start), "end": number(start + 60), "elapsed": 60},
        "array": {"job_id": 0, "task_id": None},
        "tres": {"allocated": allocated},
        "steps": [{"state": "CANCELLED"}],
    }


def wrapped(value):
    return {"set": True, "infinite": False, "number": value}
