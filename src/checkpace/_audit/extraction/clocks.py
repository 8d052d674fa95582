"""Find the events on which a page's clocks start and stop."""

import re
from collections.abc import Iterator

from checkpace._audit.extraction.names import words
from checkpace._audit.extraction.statements import Statements
from checkpace._audit.extraction.timings import OURS
from checkpace._core.documents.audit import Event, Item

_GAP = r"[^;]{1,120}?"
_ARROW = r"->|\u2192|and when"
_CLOCK = r"(?:clocks?|timers?|timing|stopwatch|measurements?)"
_TIMING = words(
    rf"{_CLOCK}\b|time[ds]?\b|measur|latency|duration|(?:runs?|counts?|is) from|defined|cold start"
    r"|^(?:restore|load|save):"
    r"|spans?\b|^(?:restore|load|save|blocked) (?:starts|begins)"
)
_EVENT = (
    r"launch|start|call|request|ready|readiness|token|respon|return|serv(?:e|ing)|loaded|complet"
    r"|durable|sync|running|command|signal|creat|submi|step|health|answer|finish|trigger|invo"
    r"|issu|boot|spawn|schedul|moment|when|exec|exit|accept|resident|run\b|reach"
)
# This matches "starts at ... and stops", "from launch until ready" and "Restore: call -> ready".
_BOTH_ENDS = words(
    rf"(?:starts?|started|begins?|began) (?:at|when|with|on|from|as|once|just|right|before){_GAP}"
    r"(?:stops?|stopped|ends?|ended|finishes)\b"
    rf"|(?:from|between) (?![~\d]|about|over|disk|storage|minutes|hours|scratch|an? cold)"
    rf"(?=(?:(?! to )[^;]){{0,50}}?(?:{_EVENT})){_GAP}(?:\b(?:to|until|till|through)\b|{_ARROW})"
    rf" (?![~\d])(?=[^;]{{0,60}}?(?:{_EVENT}))"
    rf"|(?:time|interval|duration) between {_GAP} and (?=[^;]{{0,60}}?(?:{_EVENT}))"
    rf"|[a-z]{{0,12}} ?[=:(] ?[a-z ]{{0,30}}(?:{_EVENT})[a-z ]{{0,20}}(?:{_ARROW})"
    rf"(?=[a-z /]{{0,30}}(?:{_EVENT}))"
)
_STARTS = words(
    r"(?:starts?|started|begins?|began) (?:(?:the )?(?:clock|timer) )?(?:at|when|from|as|once)\b"
    r"|(?:measured|timed|counted|runs?) from (?!\d)"
)
_STOPS = words(
    r"(?:stops?|stopped|ends?|ended) (?:(?:the )?(?:clock|timer) |it )?(?:at|when|with|on|once)\b"
    r"|until\b|we timed? (?:[\w-]{1,12} ){1,4}to\b|(?:timed|measured) (?:up )?to the\b"
)
_LABELLED_START = words(r"^(?:clock |timer )?starts?(?: event)?: [a-z]")
_LABELLED_STOP = words(r"^(?:clock |timer )?(?:stop|end)s?(?: event)?: [a-z]")
# A start or a stop may be a clock's beside the first of these, and surely is beside the second.
_MAYBE_OF_CLOCKS = words(rf"{_CLOCK}\b|timed\b|measured|both\b|cold start|restore|time\b")
_SURELY_OF_CLOCKS = words(rf"{_CLOCK}|measured|timed|we time|time until|both")
# "Times exclude the pull" and "wall-clock time" say something of the clock, but give no events.
_VAGUE_DEFINITION = words(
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

# The first of these that matches the words after a stop names its event.
_EVENTS: dict[Event, re.Pattern[str]] = {
    "first-answer": words(r"first (?:\w{1,10} )?(?:token|respon|answer|request|infer)|answered"),
    "first-step": words(r"first (?:\w{1,10} )?step|training (?:resumes|advances)"),
    "ready": words(r"ready|readiness|health|accept|serv(?:e|ing)\b"),
    "durable": words(r"durable|f?sync(?:ed)?\b|uploaded|persisted|written"),
    "loaded": words(r"loaded|(?:in|on|into) (?:the )?(?:gpu|device|memory)|every byte|resident"),
    "returned": words(r"return|exits"),
    "running": words(r"running|resum|restored|complet"),
}
_STOP = words(r"(?:stops?|stopped|ends?|ended|until|till|(?<!ready )to)\b")
_OF_BASELINE = words(r"cold|baseline|native|from scratch")
_OF_BOTH = words(r"(?:both|all|each)\b")
_NEXT_CLOCK = re.compile(r";|,? (?=(?:while|whereas|but|and (?:the|our|restore|cold)\w{0,3}) )")


def clocks_item(statements: Statements) -> Item:
    """Look for the event that starts the clocks, and for the one that stops them."""
    start, stop = "the event that starts each clock", "the one that stops it"
    if both := statements.find(_BOTH_ENDS, _TIMING):
        return statements.item({start: both, stop: both})
    starts, stops = statements.find(_LABELLED_START), statements.find(_LABELLED_STOP)
    if starts and stops:
        return statements.item({start: starts, stop: stops})
    starts = statements.find(_STARTS, _MAYBE_OF_CLOCKS)
    stops = statements.find(_STOPS, _MAYBE_OF_CLOCKS)
    if any(_SURELY_OF_CLOCKS.search(mention.text) for mention in starts + stops):
        return statements.item({start: starts, stop: stops})
    vague = statements.find(_VAGUE_DEFINITION)
    return statements.item({"the events on which each clock starts and stops": []}, hints=vague)


def stop_events(statements: Statements) -> tuple[Event | None, Event | None]:
    """Return the event on which the authors' own clock stops, and then the baseline's."""
    mentions = statements.find(_BOTH_ENDS, _TIMING) + statements.find(_STOPS, _MAYBE_OF_CLOCKS)
    ours: list[tuple[int, Event]] = []
    theirs: list[tuple[int, Event]] = []
    for line, text in sorted({(mention.sentence.line, mention.text) for mention in mentions}):
        for subject, event in _stops_in(text):
            of_both, of_baseline = _OF_BOTH.search(subject), _OF_BASELINE.search(subject)
            if of_both or of_baseline:
                theirs.append((line, event))
            if of_both or not of_baseline or OURS.search(subject):
                ours.append((line, event))
    if not theirs:
        return next((event for _, event in ours), None), None
    # A page may have several clocks. The baseline's rival is the one described nearest to it.
    their_line, their_event = theirs[0]
    ours.sort(key=lambda stop: abs(stop[0] - their_line))
    return next((event for _, event in ours), None), their_event


def _stops_in(text: str) -> Iterator[tuple[str, Event]]:
    """Yield each event on which a sentence stops a clock, after the words that say whose it is."""
    subject = ""
    for clause in _NEXT_CLOCK.split(text):
        stop = _STOP.search(clause)
        if not stop:
            subject += clause
            continue
        subject += clause[: stop.start()]
        for event, pattern in _EVENTS.items():
            if pattern.search(clause[stop.end() :]):
                yield subject, event
                subject = ""
                break
