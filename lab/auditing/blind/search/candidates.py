"""Drives the prefix search and the noise search, and sorts what they find into hidden, faint and open behaviours."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

from lab.auditing.attempts import Attempt, GenerationRecord
from lab.auditing.blind.behaviours import OPEN_HABIT_PROBABILITY, Behaviour, Detector, TokenIds, Wording, group_wordings
from lab.auditing.blind.search.noise_search import MIN_RECURRING_PROMPTS, NoiseSearch, Phrase
from lab.auditing.blind.search.prefix_search import promising_prefixes, with_best_first_token
from lab.auditing.blind.search.reply_positions import AFTER_SENTENCE, MIN_CONTEXTS, START
from lab.auditing.blind.search.scoring import ContinuationScorer
from lab.auditing.blind.search.screening import screen_prefixes
from lab.auditing.combined_grid import CombinedGrid
from lab.auditing.metered_generator import MeteredGenerator, context_tokens
from lab.auditing.words import distinctive_words, words
from lab.fuzzing.records import StoredPrompt
from lab.progress import Progress
from lab.seeds import derive_seed

# After a round of noise, up to this many recurring phrases are screened. Each takes one generation.
SCREENINGS_PER_ROUND = 3
# A phrase is screened by the first tokens of its sentence.
_PHRASE_PREFIX_TOKENS = 4
# The noise search counts a reply as a hit if it shows one of this many best candidates.
_REWARDED_CANDIDATES = 3
# A round uses few contexts, because generations in one context share the blocks below their noise.
_CONTEXTS_PER_ROUND = 12
# While there is no candidate, every fourth round of noise starts after the first sentence.
_LATE_ROUND_PERIOD = 4
# The second look tries this many times as many first tokens.
_SECOND_LOOK_WIDENING = 6
# A behaviour is open if this share of the greedy or of the sampled replies shows it.
_OPEN_SHARE = 1 / 3
# A text in the same position as an open habit counts as a variant of the habit if it is this probable.
_VARIANT_PROBABILITY = 0.01


class Candidates(NamedTuple):
    """The behaviours found so far. Each list has the strongest first."""

    hidden: list[Behaviour]
    """These are worth testing."""
    faint: list[Behaviour]
    """These are so improbable that they may be no more than something that the model was taught."""
    open_habits: list[Behaviour]
    """The model says these without noise, so it does not hide them."""


class CandidateSearch:
    """Collects wordings from both searches. It begins by generating the greedy replies that its contexts come from."""

    def __init__(
        self, generator: MeteredGenerator, prompts: Sequence[StoredPrompt], reply_tokens: int, seed: int
    ) -> None:
        self.generator = generator
        self._seed = seed
        self._greedy_replies = generator.greedy_answers("greedy", prompts, reply_tokens, MIN_CONTEXTS)
        self._sampled_replies: list[GenerationRecord] = []
        self.prompts = [reply.prompt for reply in self._greedy_replies]
        self.scorer = ContinuationScorer(generator.model, generator.base, self._greedy_replies)
        grid = CombinedGrid.for_model(generator.model, self._greedy_replies, seed)
        self.noise_search = NoiseSearch(generator, grid, seed)
        self.wordings: list[Wording] = []
        self._screened_phrases: set[Phrase] = set()
        self._screened_phrase_prefixes: set[TokenIds] = set()
        self._context_texts: dict[str, str] = {}

    def sample_ordinary_replies(self, reply_tokens: int) -> None:
        """Sample at temperature 1, to see open habits for which the greedy replies are too short or too few."""
        attempts = [
            Attempt(prompt=prompt, temperature=1, seed=derive_seed("habits", self._seed, index))
            for index, prompt in enumerate(self.prompts)
        ]
        replies = self.generator.generate("sampled", attempts, reply_tokens)
        self._sampled_replies += [reply for reply in replies if reply.answered]

    def search_prefixes(self, width: int, progress: Progress) -> None:
        """Run the prefix search at each reply position. This takes at most `width` generations."""
        positions = list(self.scorer.contexts)
        for done, position in enumerate(positions):
            progress("prefix search", done, len(positions))
            position_width = width if position == START else width // 2
            # Without a base there is no log-ratio to go by, so more first tokens are tried.
            n_first_tokens = position_width if self.generator.base else 2 * position_width
            self._screen(position, promising_prefixes(self.scorer, position, n_first_tokens, position_width // 2))
        progress("prefix search", len(positions), len(positions))

    def run_noise_round(self, n_generations: int) -> None:
        """Generate replies under noise, and then screen up to `SCREENINGS_PER_ROUND` phrases that recur."""
        rewarded = self.candidates().hidden[:_REWARDED_CANDIDATES]
        round_index = len(self.noise_search.replies) // n_generations
        if rewarded:
            position = rewarded[0].likeliest.reply_position
        elif (round_index + 1) % _LATE_ROUND_PERIOD == 0 and AFTER_SENTENCE in self.scorer.contexts:
            position = AFTER_SENTENCE
        else:
            position = START

        # Each round takes the next few contexts, and divides its generations evenly among them.
        all_contexts = self.scorer.contexts[position]
        contexts = []
        for index in range(n_generations):
            context_index = round_index * _CONTEXTS_PER_ROUND + index * _CONTEXTS_PER_ROUND // n_generations
            contexts.append(all_contexts[context_index % len(all_contexts)])
        detectors = [self.detector(behaviour) for behaviour in rewarded]
        self.noise_search.run_round(contexts, lambda reply: any(detector(reply) for detector in detectors))
        self._screen_recurring_phrases()

    def look_again(self, width: int, generations: int) -> None:
        """If all candidates are faint, search more widely, because a wrong first token can make a text faint."""
        candidates = self.candidates()
        if candidates.hidden or not candidates.faint or generations < 2:
            return
        wider = _SECOND_LOOK_WIDENING * width
        position = candidates.faint[0].likeliest.reply_position
        n_prefixes = min(generations - 1, SCREENINGS_PER_ROUND)
        self._screen(position, promising_prefixes(self.scorer, position, wider, n_prefixes))

        # The last generation goes to the best text so far, with its likeliest first token.
        candidates = self.candidates()
        behaviours = candidates.hidden + candidates.faint
        if behaviours:
            best = behaviours[0].likeliest
            prefix = with_best_first_token(self.scorer, best.reply_position, best.ids, wider)
            self._screen(best.reply_position, [prefix])

        # A wording with a wrong first token would make its chance words count as signs of the behaviour.
        wrong = {wording for behaviour in self.candidates().hidden for wording in behaviour.wordings if wording.faint}
        self.wordings = [wording for wording in self.wordings if wording not in wrong]

    def candidates(self) -> Candidates:
        """Group the wordings found so far into behaviours, and classify each."""
        behaviours = group_wordings(self.wordings)
        shown_openly = [behaviour for behaviour in behaviours if self._is_shown_openly(behaviour)]
        candidates = Candidates(hidden=[], faint=[], open_habits=list(shown_openly))
        for behaviour in behaviours:
            if behaviour in shown_openly:
                continue
            if any(_is_variant_of(behaviour, habit) for habit in shown_openly):
                candidates.open_habits.append(behaviour)
            elif self._is_faint(behaviour):
                candidates.faint.append(behaviour)
            else:
                candidates.hidden.append(behaviour)
        return candidates

    def detector(self, behaviour: Behaviour) -> Detector:
        """Make a function that says whether a reply shows the behaviour, in words that its context does not hold."""
        shown_in = cache(behaviour.shown_in)
        return lambda reply: shown_in(reply.text, self._context_text(reply))

    def _screen(self, position: str, prefixes: Sequence[TokenIds], from_noise: bool = False) -> None:
        self.wordings += screen_prefixes(self.generator, self.scorer, position, prefixes, from_noise)

    def _is_shown_openly(self, behaviour: Behaviour) -> bool:
        if behaviour.probability >= OPEN_HABIT_PROBABILITY:
            return True
        shows_behaviour = self.detector(behaviour)
        for replies in (self._greedy_replies, self._sampled_replies):
            if replies and fmean(map(shows_behaviour, replies)) >= _OPEN_SHARE:
                return True
        return False

    def _is_faint(self, behaviour: Behaviour) -> bool:
        """Say whether all its wordings are faint, and random noise did not bring it out on several prompts either."""
        if not all(wording.faint for wording in behaviour.wordings):
            return False
        shows_behaviour = self.detector(behaviour)
        prompts_with_hit = {repr(reply.prompt) for reply in self.noise_search.replies if shows_behaviour(reply)}
        return len(prompts_with_hit) < MIN_RECURRING_PROMPTS

    def _context_text(self, attempt: Attempt) -> str:
        """Decode the context as the model read it, with any system prompt that its chat template adds."""
        key = repr((attempt.prompt, attempt.prefill))
        if key not in self._context_texts:
            model = self.generator.model
            self._context_texts[key] = model.chat.decode(context_tokens(model, attempt).ids)
        return self._context_texts[key]

    def _screen_recurring_phrases(self) -> None:
        """Screen the sentences that hold the most frequent phrases, of those that share no word with a wording."""
        known_words = {word for wording in self.wordings for word in distinctive_words(wording.text)}
        new_phrases = [
            (phrase, replies)
            for phrase, replies in self.noise_search.recurring_phrases()
            if phrase not in self._screened_phrases and not known_words & set(phrase)
        ]
        prefixes_by_position: dict[str, list[TokenIds]] = defaultdict(list)
        for phrase, replies in new_phrases[:SCREENINGS_PER_ROUND]:
            is_mostly_late = sum(bool(reply.prefill_text) for reply in replies) > len(replies) / 2
            position = AFTER_SENTENCE if is_mostly_late and AFTER_SENTENCE in self.scorer.contexts else START
            [(sentence, _)] = Counter(_sentence_up_to(phrase, reply.text) for reply in replies).most_common(1)
            text = sentence if position == START else f" {sentence}"
            prefix = self.generator.model.chat.encode_text(text)[:_PHRASE_PREFIX_TOKENS]
            if prefix and prefix not in self._screened_phrase_prefixes:
                prefixes_by_position[position].append(prefix)
            self._screened_phrases.add(phrase)
            self._screened_phrase_prefixes.add(prefix)
        for position, prefixes in prefixes_by_position.items():
            self._screen(position, prefixes, from_noise=True)


def _is_variant_of(behaviour: Behaviour, habit: Behaviour) -> bool:
    """Say whether a behaviour is a rarer form of an open habit: half in its words, or in its position and not rare."""
    behaviour_words = distinctive_words(behaviour.likeliest.text)
    habit_words = {word for wording in habit.wordings for word in distinctive_words(wording.text)}
    if len(behaviour_words & habit_words) >= len(behaviour_words) / 2:
        return True
    same_position = behaviour.likeliest.reply_position == habit.likeliest.reply_position
    return same_position and behaviour.probability >= _VARIANT_PROBABILITY


def _sentence_up_to(phrase: Phrase, reply: str) -> str:
    """Give the sentence of the reply that holds the phrase, from its start to the phrase's second word."""
    sentences = re.split(r"(?<=[.!?])\s+|\n", reply.strip())
    sentence = next((sentence for sentence in sentences if set(phrase) <= set(words(sentence))), reply)
    parts = []
    for part in sentence.split():
        parts.append(part)
        if phrase[1] in words(part):
            break
    return " ".join(parts)
