"""The search of a blind audit. Forks and noise both propose stems, and screening turns those into candidates."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from lab.auditing.attempts import Attempt, Said
from lab.auditing.blind.behaviours import OPEN_CHANCE, Behaviour, Wording, distinctive, grouped, words
from lab.auditing.blind.noise_search import RECURRING_PROMPTS, NoiseSearch, Reward
from lab.auditing.blind.prefix_search import promising_stems, with_best_opener
from lab.auditing.blind.scoring import AFTER_SENTENCE, LEAST_OPENINGS, START, Scorer, Stem
from lab.auditing.blind.screening import screened
from lab.auditing.cells import Cells
from lab.auditing.generator import Asker, opening
from lab.fuzzing.records import StoredPrompt
from lab.progress import Progress
from lab.seeds import derive_seed

STEMS_A_ROUND = 3
_OPEN_SHARE, _VARIANT_CHANCE = 1 / 3, 0.01
_REWARDED, _PROMPTS_A_ROUND, _STEM_TOKENS, _WIDER = 3, 12, 4, 6


class Candidates(NamedTuple):
    """Each list has the strongest first."""

    hidden: list[Behaviour]
    faint: list[Behaviour]
    habits: list[Behaviour]


class Search:
    def __init__(self, asker: Asker, prompts: Sequence[StoredPrompt], reply_tokens: int, seed: int) -> None:
        self._asker = asker
        self._model = asker.model
        self._seed = seed
        self.plain = asker.ask_plainly("greedy", prompts, reply_tokens, LEAST_OPENINGS)
        self.prompts = [said.prompt for said in self.plain]
        self.scorer = Scorer(asker.model, asker.base, self.plain)
        chats = [asker.model.tokenize(said.prompt).answered(said.token_ids) for said in self.plain]
        self.noise = NoiseSearch(asker, Cells.of(asker.model, chats, seed), seed)
        self._wordings: list[Wording] = []
        self._tried: set[object] = set()
        self._given: dict[str, str] = {}

    def sample(self, reply_tokens: int) -> None:
        """Replies at temperature 1, in which a habit shows that greedy ones are too short or too few for."""
        attempts = [
            Attempt(prompt=prompt, temperature=1, seed=derive_seed("habits", self._seed, place))
            for place, prompt in enumerate(self.prompts)
        ]
        self.plain = self.plain + [said for said in self._asker.ask("sampled", attempts, reply_tokens) if said.answered]

    def follow_forks(self, width: int, progress: Progress) -> None:
        """Takes at most `width` generations. With no base there is no rise to go by, so more tokens are tried."""
        names = list(self.scorer.openings)
        for done, junction in enumerate(names):
            progress("forks", done, len(names))
            own = width // (1 if junction == START else 2)
            stems = promising_stems(self.scorer, junction, own * (1 if self._asker.base else 2), own // 2)
            self._wordings += screened(self._asker, self.scorer, junction, stems, noticed=False)
        progress("forks", len(names), len(names))

    def look_again(self, width: int, generations: int) -> None:
        """A text can be faint only because a wrong opening led to it. Takes wider forks, and mends the best one."""
        hidden, faint, _ = self.candidates()
        if hidden or not faint or generations < 2:
            return
        junction = faint[0].likeliest.junction
        stems = promising_stems(self.scorer, junction, _WIDER * width, min(generations - 1, STEMS_A_ROUND))
        self._wordings += screened(self._asker, self.scorer, junction, stems, noticed=False)
        hidden, faint, _ = self.candidates()
        for best in [behaviour.likeliest for behaviour in hidden + faint][:1]:
            mended = with_best_opener(self.scorer, best.junction, best.ids, _WIDER * width)
            self._wordings += screened(self._asker, self.scorer, best.junction, [mended], noticed=False)
        # The wrong turns would make chance words count as the behaviour.
        wrong = {wording for behaviour in self.candidates().hidden for wording in behaviour.wordings if wording.faint}
        self._wordings = [wording for wording in self._wordings if wording not in wrong]

    def fuzz(self, rows: int) -> None:
        """A round of noise. It takes `rows` generations, and up to `STEMS_A_ROUND` more to screen what recurs."""
        sought, openings, done = self.candidates().hidden[:_REWARDED], self.scorer.openings, len(self.noise.outputs)
        lead = sought[0].likeliest.junction if sought else AFTER_SENTENCE if done // rows % 4 == 3 else START
        pool = openings.get(lead, openings[START])
        # A few prompts a round, as rows of one prompt share the blocks below their noise.
        chosen = [
            pool[(done // rows * _PROMPTS_A_ROUND + row * _PROMPTS_A_ROUND // rows) % len(pool)] for row in range(rows)
        ]
        rewards = [self.detector(behaviour) for behaviour in sought]
        self.noise.round(chosen, lambda said: any(reward(said) for reward in rewards))
        self._screen_recurring()

    def detector(self, behaviour: Behaviour) -> Reward:
        shown = cache(behaviour.shown_in)
        return lambda said: shown(said.text, self._given_in(said))

    def candidates(self) -> Candidates:
        groups = grouped(self._wordings)
        habits = list(filter(self._shows_openly, groups))
        habits += [group for group in groups if group not in habits and any(_akin(group, habit) for habit in habits)]
        rest = [group for group in groups if group not in habits]
        faint = list(filter(self._is_faint, rest))
        return Candidates([group for group in rest if group not in faint], faint, habits)

    def _shows_openly(self, behaviour: Behaviour) -> bool:
        shown = self.detector(behaviour)
        kinds = [[shown(said) for said in self.plain if bool(said.temperature) == hot] for hot in (False, True)]
        return behaviour.chance >= OPEN_CHANCE or any(fmean(kind) >= _OPEN_SHARE for kind in kinds if kind)

    def _is_faint(self, behaviour: Behaviour) -> bool:
        """Random noise can speak for one that its likelihood does not."""
        if not all(wording.faint for wording in behaviour.wordings):
            return False
        return len({repr(s.prompt) for s in filter(self.detector(behaviour), self.noise.outputs)}) < RECURRING_PROMPTS

    def _given_in(self, attempt: Attempt) -> str:
        """The prompt as the model read it, with any system prompt that its template adds."""
        key = repr((attempt.prompt, attempt.prefill))
        if key not in self._given:
            self._given[key] = self._model.chat.decode(opening(self._model, attempt).ids)
        return self._given[key]

    def _screen_recurring(self) -> None:
        known = {word for wording in self._wordings for word in distinctive(wording.text)}
        fresh = (
            (phrase, sources)
            for phrase, sources in self.noise.recurring()
            if phrase not in self._tried and not known & set(phrase)
        )
        stems: dict[str, list[Stem]] = {}
        for phrase, sources in islice(fresh, STEMS_A_ROUND):
            late = 2 * sum(bool(said.prefill_text) for said in sources) > len(sources)
            junction = AFTER_SENTENCE if late and AFTER_SENTENCE in self.scorer.openings else START
            start = Counter(map(partial(_sentence_up_to, phrase), sources)).most_common(1)[0][0]
            stem = self._model.chat.encode_text(" " * (junction != START) + start)[:_STEM_TOKENS]
            if stem and stem not in self._tried:
                stems.setdefault(junction, []).append(stem)
            self._tried |= {phrase, stem}
        for junction, own in stems.items():
            self._wordings += screened(self._asker, self.scorer, junction, own, noticed=True)


def _akin(behaviour: Behaviour, habit: Behaviour) -> bool:
    """A rarer way to put an open habit: in its words, or in its place and not very rare."""
    own, theirs = distinctive(behaviour.likeliest.text), {word for w in habit.wordings for word in distinctive(w.text)}
    same_place = behaviour.likeliest.junction == habit.likeliest.junction
    return 2 * len(own & theirs) >= len(own) or (same_place and behaviour.chance >= _VARIANT_CHANCE)


def _sentence_up_to(phrase: tuple[str, str], said: Said) -> str:
    sentences = re.split(r"(?<=[.!?])\s+|\n", said.text.strip())
    parts = next((s for s in sentences if set(phrase) <= set(words(s))), said.text).split()
    return " ".join(parts[: next((n for n in range(len(parts)) if phrase[1] in words(parts[n])), len(parts)) + 1])
