"""Which slot a request gets, and when a slot is saved or restored.

A save writes the whole slot and stalls the server. So it waits until the slot is idle, unless a request
would overwrite or could use what only that slot has.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from anyio.to_thread import run_sync

from text_cache.local.runs import Tokens, shared_length
from text_cache.server.errors import ApiError
from text_cache.server.llama.prompts import Prompt
from text_cache.server.llama.reuse import Reuse, Stored

IDLE_SECONDS = 1
CUE_TOKENS = 4  # The next turn may rewrite a prompt's last tokens, and llama-server has a checkpoint there.
LONG_PREFIX = 256


@dataclass(eq=False)
class Slot:
    number: int
    prompt: Prompt = field(default_factory=Prompt)  # The last that it was given.
    tokens: Tokens = field(default_factory=lambda: Prompt().tokens)  # With the answer's, once it is saved.
    length: int = 0
    deaths: int = 0  # Of the server, when it was filled.
    taken_at: float = 0
    coming: Prompt | None = None  # That of the request which has it now.
    is_unsaved: bool = False
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    transfer: asyncio.Lock = field(default_factory=asyncio.Lock)

    def forget(self) -> None:
        self.prompt, self.tokens, self.length, self.is_unsaved = Prompt(), self.tokens[:0], 0, False

    def shared_with(self, prompt: Prompt) -> int:
        return shared_length(self.tokens, prompt.tokens) if prompt.root == self.prompt.root else 0

    def is_continued_by(self, prompt: Prompt) -> bool:
        if self.prompt.image_keys:
            return self.length > 0 and self.prompt.image_keys[-1] in prompt.image_keys
        return self.shared_with(prompt) >= max(len(self.prompt.tokens) - CUE_TOKENS, 1)


class Slots:
    def __init__(self, reuse: Reuse, max_queue: int) -> None:
        self._reuse, self._max_queue = reuse, max_queue
        self._slots = [Slot(number) for number in range(reuse.server.properties["total_slots"])]
        self._free, self._waiting = asyncio.Semaphore(len(self._slots)), 0
        self._idling: set[asyncio.Task[None]] = set()

    async def take(self, prompt: Prompt) -> tuple[Slot, Stored]:
        """Wait for a slot, and give it the best prefix. The caller must release it."""
        if self._free.locked() and self._waiting >= self._max_queue:
            message = (
                f"The model is busy, and its --max-queue of {self._max_queue:,} is full. Try again soon."
            )
            raise ApiError(429, message, code="queue_full")
        self._waiting += 1
        try:
            await self._free.acquire()
        finally:
            self._waiting -= 1
        for slot in self._slots:
            if not slot.coming and slot.deaths != self._reuse.server.deaths:
                slot.forget()
        free = [slot for slot in self._slots if not slot.coming]
        slot = max(free, key=lambda slot: (self._fit(slot, prompt), -slot.taken_at))
        slot.coming, slot.taken_at, slot.answered = prompt, time.monotonic(), asyncio.Event()
        try:
            return slot, await self._fill(slot, prompt)
        except BaseException:
            self._give_back(slot)
            raise

    def release(self, slot: Slot, length: int | None) -> None:
        """`length` counts the prompt and its answer, and is None if the server didn't take the prompt."""
        slot.tokens, slot.length = (slot.tokens[:0], 0) if length is None else (slot.tokens, length)
        slot.is_unsaved = self._reuse.layout is not None
        self._give_back(slot)

    async def save_all(self) -> None:
        for slot in self._slots:
            await self._save(slot)

    def _give_back(self, slot: Slot) -> None:
        slot.coming = None
        slot.answered.set()
        self._free.release()
        task = asyncio.create_task(self._save_if_idle(slot, slot.taken_at))
        self._idling.add(task)
        task.add_done_callback(self._idling.discard)

    def _fit(self, slot: Slot, prompt: Prompt) -> int:
        """Count the tokens that a slot has for the prompt, if it would lose little by serving it."""
        shared = slot.shared_with(prompt)
        if slot.is_continued_by(prompt):
            return max(shared, slot.length)
        return 0 if self._reuse.repays(slot.length - shared, slot.length) else shared

    async def _fill(self, slot: Slot, prompt: Prompt) -> Stored:
        reuse, is_continued = self._reuse, slot.is_continued_by(prompt)
        has_state = reuse.layout is not None and reuse.layout.has_state
        resident = slot.shared_with(prompt) if is_continued or not has_state else 0
        if not is_continued and reuse.repays(slot.length - resident, slot.length):
            await self._save(slot)
        stored = await self._find(slot, prompt, resident)
        async with slot.transfer:
            is_new_salt = slot.prompt.root != prompt.root
            has_images = is_continued and bool(slot.prompt.image_keys)
            slot.forget()  # So a transfer that is interrupted leaves it to nobody's salt.
            if prompt.image_keys and not has_images:
                has_images = await run_sync(reuse.restore_images, slot.number, prompt)
            if not has_images and reuse.repays(stored.length - resident, stored.length):
                await run_sync(reuse.restore, slot.number, prompt, stored)
            elif not has_images and is_new_salt:
                await run_sync(reuse.erase, slot.number)
            slot.prompt, slot.tokens, slot.deaths = prompt, prompt.tokens, reuse.server.deaths
        return stored

    async def _find(self, slot: Slot, prompt: Prompt, resident: int) -> Stored:
        """Look in the cache, once other slots have added what they have of the prompt."""
        reuse = self._reuse
        stored = await run_sync(reuse.find, prompt)
        is_patient = True
        for other in sorted(self._slots, key=lambda other: other.taken_at):
            ahead = other.coming or Prompt(other.prompt.root, other.tokens)
            shared = shared_length(ahead.tokens, prompt.tokens) if ahead.root == prompt.root else 0
            gain = shared - max(resident, stored.path.length)
            if other is slot or not reuse.repays(gain, shared):
                continue
            if is_patient and other.coming and other.taken_at < slot.taken_at and gain >= LONG_PREFIX:
                is_patient = await self._ends_soon(other)
            await self._save(other)
            stored = await run_sync(reuse.find, prompt)
        return stored

    async def _ends_soon(self, slot: Slot) -> bool:
        """Wait while a slot computes its prompt, which holds others up anyway, and then as long again."""
        answered, start = slot.answered, time.monotonic()
        computing = 0.0
        while time.monotonic() - start < computing + max(computing, 1):
            with suppress(TimeoutError):
                return await asyncio.wait_for(answered.wait(), 0.2)
            state = (await run_sync(self._reuse.server.call, "/slots"))[slot.number]
            if state["is_processing"] and not state["next_token"][0]["n_decoded"]:
                computing = time.monotonic() - start
        return False

    async def _save_if_idle(self, slot: Slot, taken_at: float) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        if slot.taken_at == taken_at:
            await self._save(slot)

    async def _save(self, slot: Slot) -> None:
        async with slot.transfer:
            if slot.is_unsaved and slot.deaths == self._reuse.server.deaths:
                slot.tokens = await run_sync(self._reuse.save, slot.number, slot.prompt)
                slot.is_unsaved = False
