"""The `truetoken` command, with slow steps, and faults that a request's stop string sets off."""

import asyncio
import time

from truetoken.cli import main
from truetoken.engine.engine import Engine
from truetoken.service import Service


def plant_faults():
    enqueue, step, start = Engine.enqueue, Engine.step, Service.start

    def raise_with(text):
        def fail(*arguments):
            raise KeyError(text)

        return fail

    def faulty_enqueue(self, sequence):
        enqueue(self, sequence)
        request = sequence.request
        fail = raise_with(self.tokenizer.decode(request.prompt_ids))
        if "fault in the engine" in request.stopping.strings:
            self.backend.run = fail
        if "fault in a sequence" in request.stopping.strings:
            sequence.transcript.push = fail

    async def faulty_start(self, inputs, options, *arguments):
        if "wait in a route" in (options.stop or ()):
            print("The route waits", flush=True)
            await asyncio.to_thread(time.sleep, 3600)
        if "hold the loop" in (options.stop or ()):
            print("The loop is held", flush=True)
            time.sleep(3600)
        if "fault in a route" in (options.stop or ()):
            raise KeyError(inputs)
        return await start(self, inputs, options, *arguments)

    def slow_step(self):
        time.sleep(0.01)
        return step(self)

    Engine.enqueue, Engine.step, Service.start = faulty_enqueue, slow_step, faulty_start


if __name__ == "__main__":
    plant_faults()
    main()
