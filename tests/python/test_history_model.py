"""Random histories of jobs, moves and damage, checked against a small model of the rules.

The model keeps every commit, with a plain pointer to its parent, which the directory cannot.
"""

import collections
import os
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from support import flip

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclass(eq=False)
class Commit:
    number: int
    step: int
    parent: "Commit | None"
    loss: int
    nan: bool
    damage: str | None = None  # the file that is damaged
    knew_damaged: set = field(default_factory=set)

    def lineage(self):
        return [self, *(self.parent.lineage() if self.parent else [])]

    @property
    def root(self):
        return self.lineage()[-1]


@dataclass
class Job:
    checkpointer: hr.Checkpointer
    keep: hr.Keep
    overwrite: bool
    parent: Commit | None = None
    resumed: bool = False
    seen: int | None = None
    loaded: tuple[Commit, int] | None = None
    own: list = field(default_factory=list)
    knew_damaged: set = field(default_factory=set)


class World:
    def __init__(self, folder, seed, events):
        self.run, self.attic = folder / "run", folder / "attic"
        self.attic.mkdir(parents=True)
        self.random = random.Random(seed)
        self.events = events
        self.here, self.away = {}, []
        self.count = 0
        self.rollback = None

    def readable(self):
        commits = (each for each in self.here.values() if each.damage != "manifest.json")
        return sorted(commits, key=lambda each: each.number)

    def newest(self):
        return max((each.number for each in self.readable()), default=0)

    def is_abandoned(self, commit):
        kin = [
            each for each in (*self.readable(), self.rollback) if each and each.root is commit.root
        ]
        return commit not in max(kin, key=lambda each: each.number).lineage()

    def start(self):
        pick = self.random.choice
        keep = hr.Keep(pick([1, 2, 3]), pick([None, None, 4]), pick([None, None, "loss"]))
        overwrite = self.random.random() < 0.15
        job = Job(hr.Checkpointer(self.run, keep, overwrite=overwrite), keep, overwrite)
        how = pick(["fresh", "restore", "restore", "restore", "rollback", "load"])
        if how != "fresh":
            step = pick(list(self.here)) if self.here and how != "restore" else None
            self.read(job, step, is_load=how == "load")
        return job

    def read(self, job, step, is_load):
        if step is None:
            tried = [each for each in reversed(self.readable()) if not self.is_abandoned(each)]
        else:
            tried = [self.here[step]]
        taken = next((each for each in tried if not each.damage), None)
        job.knew_damaged |= set(tried[: tried.index(taken)] if taken else tried)
        state = {"model": {"w": np.zeros(2)}, "number": 0}

        def call():
            if is_load:
                state.update(job.checkpointer.load(step))
                return taken.step
            return job.checkpointer.restore(state, step)

        if taken is None and (self.here or is_load):
            with pytest.raises((hr.DamageError, hr.UsageError)):
                call()
            self.events["nothing to resume"] += 1
            return
        assert (call(), state["number"]) == ((taken.step, taken.number) if taken else (None, 0))
        if is_load:
            job.loaded = taken, self.newest()
        else:
            job.parent, job.resumed, job.seen = taken, bool(taken), self.newest()

    def refusal(self, job, step):
        if job.loaded and step >= job.loaded[0].step:
            (job.parent, job.seen), job.resumed = job.loaded, True
        elif job.loaded and not job.overwrite:
            return "has not resumed"
        job.loaded = None
        if job.seen is not None and self.newest() > job.seen:
            return "another job has committed"
        if job.overwrite:
            return None
        lost = [each for each in self.here.values() if each.damage == "manifest.json"]
        root = job.parent and job.parent.root
        earlier = [each for each in self.readable() if each.root is not root]
        if job.resumed:
            return "another run" if self.here.get(step) in earlier else None
        earlier = sorted(lost, key=lambda each: each.step) + earlier
        if self.here.get(step) in earlier or (earlier and step <= earlier[-1].step):
            return "an earlier run"
        return None

    def last_good(self, head):
        commits = [each for each in head.lineage() if each in self.readable()] + self.readable()[
            ::-1
        ]
        return next(
            (each for each in commits if not each.nan and each not in head.knew_damaged), None
        )

    def save(self, job, step):
        self.count += 1
        loss, nan = self.random.randrange(20), self.random.random() < 0.2
        refusal = self.refusal(job, step)
        commit = Commit(self.count, step, job.parent, loss, nan)
        for each in self.readable():
            job.knew_damaged |= each.knew_damaged
        commit.knew_damaged = job.knew_damaged & set(self.readable()) - {self.here.get(step)}
        if not refusal and nan and (good := self.last_good(commit)) and good.step == step:
            refusal = "will not replace"

        state = {"model": {"w": np.full(2, np.nan if nan else 1.0)}, "number": commit.number}
        if refusal:
            with pytest.raises(hr.Error, match=refusal):
                job.checkpointer.save(step, state, {"loss": loss}).wait()
            self.events[refusal] += 1
            return False
        job.checkpointer.save(step, state, {"loss": loss}).wait()
        self.here[step] = commit
        abandons = any(e.root is commit.root and self.is_abandoned(e) for e in self.readable())
        if job.parent and not job.own and (abandons or self.rollback):
            self.rollback = commit
            self.events["rollback"] += abandons
        job.parent, job.seen = commit, commit.number
        job.own.append(commit)
        self.apply_keep(job, commit)
        return True

    def apply_keep(self, job, head):
        own = [each for each in self.readable() if job.overwrite or each.root is head.root]
        whole = [each for each in own if each not in head.knew_damaged]
        recent = sorted(whole, key=lambda each: not self.is_abandoned(each))[-job.keep.last :]
        kept = {*recent, self.last_good(head)}
        if job.keep.best:
            kept.add(min(whole, key=lambda each: each.loss))
        oldest = min(each.number for each in recent) if len(recent) == job.keep.last else 0
        kept |= {each for each in head.knew_damaged if each.number > oldest}
        for each in own:
            if each not in kept and not (job.keep.every and each.step % job.keep.every == 0):
                del self.here[each.step]
                self.events["deleted"] += 1
        self.events["last good kept"] += head.nan and self.last_good(head) not in {None, *recent}

    def train(self, job):
        source = job.loaded[0] if job.loaded else job.parent
        step = source.step if source else self.random.choice([0, max(self.here, default=0)])
        step += self.random.choice([-3, 0, 1, 1, 1, 1, 1, 2])
        with job.checkpointer:
            for _ in range(self.random.randint(1, 4)):
                if not self.save(job, max(step, 0)):
                    break
                step = max(step, 0) + self.random.randint(1, 2)

    def disturb(self):
        what = self.random.choice(["away", "back", "back", "damage", None, None])
        if what == "back" and (free := [each for each in self.away if each.step not in self.here]):
            self.away.remove(commit := self.random.choice(free))
            (self.attic / str(commit.number)).rename(self.run / f"step-{commit.step}")
            self.here[commit.step] = commit
            self.events["moved back"] += 1
        elif what == "away" and self.here:
            self.away.append(commit := self.here.pop(self.random.choice(list(self.here))))
            (self.run / f"step-{commit.step}").rename(self.attic / str(commit.number))
        elif what == "damage" and (whole := [e for e in self.here.values() if not e.damage]):
            commit = self.random.choice(whole)
            commit.damage = self.random.choice(["manifest.json", "model.safetensors"])
            flip(self.run / f"step-{commit.step}" / commit.damage, -2)

    def check(self, cli):
        assert hr.Checkpointer(self.run).steps() == [each.step for each in self.readable()]
        assert {each.name for each in self.run.glob("step-*")} == {f"step-{n}" for n in self.here}
        if self.here:
            status = int(len(self.readable()) < len(self.here))
            rows = cli("ls", self.run, "--json", status=status)["checkpoints"]
            marked = [each["step"] for each in rows if each.get("abandoned")]
            assert marked == [each.step for each in self.readable() if self.is_abandoned(each)]


def test_random_histories_follow_the_rules(tmp_path, cli):
    events = collections.Counter()
    for seed in range(400 if os.environ.get("HEADRACE_SOAK") else 25):
        world = World(tmp_path / str(seed), seed, events)
        for _ in range(14):
            job = world.start()
            if world.random.random() < 0.15:
                world.train(world.start())  # a rival, between this job's resume and its first save
            world.train(job)
            world.disturb()
            world.check(cli)
    rules = {"another job has committed", "an earlier run", "another run", "has not resumed"}
    paths = {"rollback", "deleted", "moved back", "last good kept", "nothing to resume"}
    assert set(+events) == rules | paths | {"will not replace"}
