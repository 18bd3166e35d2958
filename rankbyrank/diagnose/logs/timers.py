"""Compares the stacks that ``faulthandler.dump_traceback_later`` printed, if that is all a log has.

Its timer may run out in a job that goes on, so it is no timeout that other errors follow from.
"""

from rankbyrank.diagnose.logs.job import Job, ranks_of
from rankbyrank.diagnose.logs.rules import say
from rankbyrank.diagnose.logs.sites import Hang, rarest_first, worth_listing
from rankbyrank.diagnose.logs.writing import name


def ran_out(job: Job) -> Hang | None:
    timers = [event for event in job.events if event.fields.get("launcher") == "timer"]
    if not timers:
        return None
    last = {event.rank: event for event in timers}.values()
    *rest, most = groups = rarest_first(last, lambda event: event.place)
    odd = [event for group in rest for event in group]
    whole = len(ranks_of(timers)) >= job.size.world and all(event.place for event in last)
    ranks = ranks_of(odd) if whole and len(odd) < len(most) else []
    listed = [group for group in worth_listing(groups) if group[0].place]
    places = "; ".join(f"{name(ranks_of(group))} at {group[0].place}" for group in listed)
    summary = say("timer") + (say("timer_places", places=places) if places else "")
    return Hang(summary, "", ranks, [group[0] for group in groups], "timer_cause", "timer_advice")
