"""A silent rank is judged by its last pulse, which must not claim a slow section that is over."""

import threading
import time

from otptorch.training.rank.vitals import Vitals


class StandInLink:
    def __init__(self, vitals, before_sending):
        self.pulses, self._before_sending = [], before_sending
        vitals._link = self

    def send(self, pulse):
        self._before_sending(pulse)
        self.pulses.append(pulse)


def test_a_beat_from_inside_a_slow_section_does_not_overtake_its_end():
    vitals, is_under_way = Vitals(), threading.Event()

    def hold_up_beats(pulse):
        if pulse.beat:
            is_under_way.set()
            time.sleep(0.1)

    link = StandInLink(vitals, hold_up_beats)
    with vitals.slow(60):
        (beat := threading.Thread(target=vitals._send, args=[1])).start()
        assert is_under_way.wait(30)
    beat.join()
    assert [pulse.allowance for pulse in link.pulses] == [60, 60, None]


def test_an_injected_hang_waits_until_the_end_of_a_slow_section_has_been_told():
    vitals, excused = Vitals(), []
    StandInLink(vitals, lambda pulse: excused.append(vitals.is_excused(None)))
    with vitals.slow(60):
        pass
    assert [*excused, vitals.is_excused(None)] == [True, True, False]


def test_after_the_loop_a_main_thread_makes_progress_only_by_moving():
    vitals = Vitals()
    vitals.watch_stack()
    first, second = (vitals._pulse(0).progress for _ in range(2))
    assert first == second < vitals._pulse(0).progress
