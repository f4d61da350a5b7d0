import signal

from composer import Callback
from llmfoundry import registry


class PressesCtrlC(Callback):
    def __init__(self, step, times=1, number=signal.SIGINT):
        self.step, self.times, self.number = step, times, number

    def after_forward(self, state, logger):
        if state.timestamp.batch + 1 == self.step:
            self.step = None
            for _ in range(self.times):
                signal.raise_signal(self.number)


def ctrl_c_in(step):
    registry.callbacks.register("test_ctrl_c", func=PressesCtrlC)
    return f"callbacks.test_ctrl_c.step={step}"
