"""The events on which a page's clocks start and stop."""

import re

from checkpace._audit.reading.names import pattern
from checkpace._audit.reading.parts import Found, of_parts
from checkpace._audit.reading.sides import OURS
from checkpace._audit.reading.statements import Hit, Statements
from checkpace._core.documents.audit import Event

_GAP = r"[^;]{1,120}?"
_ARROW = r"->|\u2192|and when"
_CLOCK = r"(?:clocks?|timers?|timing|stopwatch|measurements?)"
_TIMING = pattern(
    rf"{_CLOCK}\b|time[ds]?\b|measur|latency|duration|(?:runs?|counts?|is) from|defined|cold start"
    r"|^(?:restore|load|save):"
    r"|spans?\b|^(?:restore|load|save|blocked) (?:starts|begins)"
)
_EVENT = (
    r"launch|start|call|request|ready|readiness|token|respon|return|serv(?:e|ing)|loaded|complet"
    r"|durable|sync|running|command|signal|creat|submi|step|health|answer|finish|trigger|invo"
    r"|issu|boot|spawn|schedul|moment|when|exec|exit|accept|resident|run\b|reach"
)
_BOTH_ENDS = pattern(
    rf"(?:starts?|started|begins?|began) (?:at|when|with|on|from|as|once|just|right|before){_GAP}"
    r"(?:stops?|stopped|ends?|ended|finishes)\b"
    rf"|(?:from|between) (?![~\d]|about|over|disk|storage|minutes|hours|scratch|an? cold)"
    rf"(?=(?:(?! to )[^;]){{0,50}}?(?:{_EVENT})){_GAP}(?:\b(?:to|until|till|through)\b|{_ARROW})"
    rf" (?![~\d])(?=[^;]{{0,60}}?(?:{_EVENT}))"
    rf"|(?:time|interval|duration) between {_GAP} and (?=[^;]{{0,60}}?(?:{_EVENT}))"
    rf"|[a-z]{{0,12}} ?[=:(] ?[a-z ]{{0,30}}(?:{_EVENT})[a-z ]{{0,20}}(?:{_ARROW})"
    rf"(?=[a-z /]{{0,30}}(?:{_EVENT}))"
)
_STARTS = pattern(
    r"(?:starts?|started|begins?|began) (?:(?:the )?(?:clock|timer) )?(?:at|when|from|as|once)\b"
    r"|(?:measured|timed|counted|runs?) from (?!\d)"
)
_STOPS = pattern(
    r"(?:stops?|stopped|ends?|ended) (?:(?:the )?(?:clock|timer) |it )?(?:at|when|with|on|once)\b"
    r"|until\b|we timed? (?:[\w-]{1,12} ){1,4}to\b|(?:timed|measured) (?:up )?to the\b"
)
_LABELLED_START = pattern(r"^(?:clock |timer )?starts?(?: event)?: [a-z]")
_LABELLED_STOP = pattern(r"^(?:clock |timer )?(?:stop|end)s?(?: event)?: [a-z]")
_OF_CLOCKS = pattern(rf"{_CLOCK}\b|timed\b|measured|both\b|cold start|restore|time\b")
_SURELY = pattern(rf"{_CLOCK}|measured|timed|we time|time until|both")
_LOOSELY = pattern(
    r"time (?:\w{1,10} ){0,3}(?:to|for|until) [^;]{0,70}?(?:ready|first (?:token|respon|request"
    r"|step))"
    rf"|(?:{_CLOCK}|times?|timings|numbers|figures|latency|table)\b[^;]{{0,30}}? "
    r"(?:in|ex)clud(?:es?|ing)\b|(?:time|latency|duration)(?: =|\b[^;]{0,20}? (?:defined"
    r"|measured) as)"
    r"|we (?:measured?|timed?|report) (?:only )?(?:the|how) (?:[\w-]{1,10} ){0,2}(?:time|long"
    r"|durat)"
    r"|(?:is|are|measures?|shows?|reports?) (?:\w{1,8} )?the (?:[\w-]{1,10} )?time (?:to|for|it"
    r"|that"
    r"|needed|taken|spent|required)|calls to +\w{0,20}(?:save|load)|wall[ -]clock"
    r"|(?:out of|excluded from|included in) the (?:measurement|tim)"
    r"|(?:training|main thread|gpus?) (?:was|were|is only) (?:blocked|paused|stalled)"
    r"|(?:time|latency) (?:is|means) (?:how long|end.to.end)|the metric is|includes the time"
    r"|time.to.(?:serv|healthy|first.(?:infer|output))|\w{3,10}[ -]to[ -](?:ready|serv(?:ing|ed))\b"
    rf"|(?:{_ARROW}) ?(?:first (?:token|respon|request|step)|ready)|blocking (?:time|m?s\b)"
    r"|training (?:loop )?(?:is )?blocked"
    r"|end.to.end (?:\w{1,10} ){0,2}(?:time|latency) (?:is|incl|cover|meas)"
)
_EVENTS: dict[Event, re.Pattern[str]] = {
    "first-answer": pattern(r"first (?:\w{1,10} )?(?:token|respon|answer|request|infer)|answered"),
    "first-step": pattern(r"first (?:\w{1,10} )?step|training (?:resumes|advances)"),
    "ready": pattern(r"ready|readiness|health|accept|serv(?:e|ing)\b"),
    "durable": pattern(r"durable|f?sync(?:ed)?\b|uploaded|persisted|written"),
    "loaded": pattern(r"loaded|(?:in|on|into) (?:the )?(?:gpu|device|memory)|every byte|resident"),
    "returned": pattern(r"return|exits"),
    "running": pattern(r"running|resum|restored|complet"),
}
_STOP = pattern(r"(?:stops?|stopped|ends?|ended|until|till|(?<!ready )to)\b")
_OF_BASELINE = pattern(r"cold|baseline|native|from scratch")
_OF_BOTH = pattern(r"(?:both|all|each)\b")
_NEXT_CLOCK = re.compile(r";|,? (?=(?:while|whereas|but|and (?:the|our|restore|cold)\w{0,3}) )")


def clocks(page: Statements) -> Found:
    both = list(page.find(_BOTH_ENDS, _TIMING))
    labelled = [next(page.find(each), None) for each in (_LABELLED_START, _LABELLED_STOP)]
    if not both and labelled[0] and labelled[1]:
        return of_parts({"its start": [labelled[0]], "its stop": [labelled[1]]})
    starts = both or list(page.find(_STARTS, _OF_CLOCKS))
    stops = both or list(page.find(_STOPS, _OF_CLOCKS))
    if not both and not any(_SURELY.search(each.text) for each in (*starts, *stops)):
        loose = list(page.find(_LOOSELY))
        return of_parts({"": loose, "the events on which each clock starts and stops": []})
    return of_parts({"the event that starts each clock": starts, "the one that stops it": stops})


def stop_events(page: Statements) -> tuple[Event | None, Event | None]:
    """Where the clock stops, and where the baseline's does."""
    hits: list[Hit] = [*page.find(_BOTH_ENDS, _TIMING), *page.find(_STOPS, _OF_CLOCKS)]
    ours: list[tuple[int, Event]] = []
    theirs: list[tuple[int, Event]] = []
    for line, text in sorted({(each.statement.sentence.line, each.text) for each in hits}):
        about = ""
        for clause in _NEXT_CLOCK.split(text):
            stop = _STOP.search(clause)
            about += clause[: stop.start()] if stop else clause
            tail = clause[stop.end() :] if stop else ""
            if not (event := next((e for e in _EVENTS if _EVENTS[e].search(tail)), None)):
                continue
            both = _OF_BOTH.search(about)
            theirs += [(line, event)] * bool(both or _OF_BASELINE.search(about))
            ours += [(line, event)] * bool(
                both or OURS.search(about) or not _OF_BASELINE.search(about)
            )
            about = ""
    if not theirs:
        return next((event for _, event in ours), None), None
    # A page may have several clocks. The baseline's rival is the one described nearest to it.
    line, event = theirs[0]
    return min(ours, key=lambda each: abs(each[0] - line), default=(0, None))[1], event
