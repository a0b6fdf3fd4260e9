"""Small real runs on conversations, and the rows that their steps really got."""

import dataclasses
import shutil

import transformers
import trl
from datasets import Dataset
from peft import PeftModel, get_peft_model
from tokenizers.processors import TemplateProcessing

from servable_lora import ServableLoRA, verify
from tests.support import tiny

EXCHANGES = {
    "Which planet is red?": "Mars is.",
    "Translate dog to German.": "Hund",
    "How many legs has a spider?": "It has eight of them.",
    "name a prime": "Seven!",
    "Who wrote Emma?": "Jane Austen did.",
    "Is glass a metal?": "No, never.",
    "Say something kind": "You look well today.",
    "12 minus 5?": "7",
}
SPECIALS = ["<|end|>"]
MERGES = [("Ċ", "Ċ"), ("Ġ", "M"), ("Ġ", "H"), ("Ġ", "I"), ("Ġ", "S"), ("Ġ", "J"), ("Ġ", "N"), ("Ġ", "Y")]
"""As in real tokenizers, a space joins the word after it, and two line breaks are one token."""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def save_base(folder):
    return tiny.save_base(folder, specials=SPECIALS, merges=MERGES, max_position_embeddings=1024)


@dataclasses.dataclass
class ChatRun:
    """A set-up gets one of these, and returns a trainer from `sft`, `plain` or `other`."""

    base: object
    folder: object
    callback: object = dataclasses.field(default_factory=ServableLoRA)
    turns: list = dataclasses.field(default_factory=lambda: [[user(question)] for question in EXCHANGES])
    """What a client would send for each row."""
    answers: list = dataclasses.field(default_factory=lambda: list(EXCHANGES.values()))
    rows: list = dataclasses.field(default_factory=list)
    """The token ids of each sequence that the model has embedded in training."""

    @property
    def out(self):
        return self.folder / "out"

    @property
    def chats(self):
        return [[*turns, assistant(answer)] for turns, answer in zip(self.turns, self.answers, strict=True)]

    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.base)

    def change_base(self, *, template=tiny.CHAT_TEMPLATE, adds_bos=False):
        tokenizer = self.tokenizer()
        tokenizer.chat_template = template
        if adds_bos:
            tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        self.base = shutil.copytree(self.base, self.folder / "base", ignore=shutil.ignore_patterns("*.jinja"))
        tokenizer.save_pretrained(self.base)

    def texts(self, pattern):
        """Return each exchange in a format with the fields `question` and `answer`."""
        return [pattern.format(question=question, answer=answer) for question, answer in EXCHANGES.items()]

    def other(self, trainer_class, config_class, rows, model=None, settings=(), **options):
        usual = {"per_device_train_batch_size": 4, "save_strategy": "no", "use_cpu": True, "bf16": False}
        args = config_class(**tiny.settings(self.out, **usual | {"gradient_checkpointing": False} | dict(settings)))
        transformers.set_seed(0)
        model = model or tiny.load(self.base)
        if not isinstance(model, PeftModel):
            model = get_peft_model(model, tiny.lora_config())
        if isinstance(rows, list):
            rows = Dataset.from_list(rows)
        options.setdefault("processing_class", self.tokenizer())
        callbacks = [self.callback] if self.callback else []
        return trainer_class(model=model, args=args, train_dataset=rows, callbacks=callbacks, **options)

    def sft(self, rows=None, model=None, formatting_func=None, **settings):
        rows = rows or [{"messages": chat} for chat in self.chats]
        return self.other(trl.SFTTrainer, trl.SFTConfig, rows, model, settings, formatting_func=formatting_func)

    def on_texts(self, texts, **settings):
        return self.sft([{"text": text} for text in texts], **settings)

    def plain(self, rows, trainer_class=transformers.Trainer, settings=(), **options):
        options.setdefault("data_collator", transformers.DataCollatorForSeq2Seq(self.tokenizer()))
        return self.other(trainer_class, transformers.TrainingArguments, rows, settings=settings, **options)

    def tokenized(self, prompts, answers=None):
        """Return rows in which only the answers are in the loss."""
        tokenizer = self.tokenizer()
        rows = []
        for prompt, answer in zip(prompts, answers or [f"{answer}</s>" for answer in self.answers], strict=True):
            prompt_ids, answer_ids = tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
            rows.append({"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids})
        return rows

    def train(self, set_up):
        """Train and save, and return the report of the final adapter."""
        self.trainer = set_up(self)
        embedding = self.trainer.model.get_input_embeddings()

        def keep(module, inputs):
            if module.training:
                self.rows += inputs[0].tolist()

        with embedding.register_forward_pre_hook(keep):
            self.trainer.train()
        self.trainer.save_model()
        return verify(self.out).adapters[-1]

    def has_row_with(self, prompt, answer):
        """Whether training saw these token ids, directly followed by the answer."""
        tokenizer = self.tokenizer()
        for row in self.rows:
            row = [token for token in row if token != tokenizer.pad_token_id]
            rest = tokenizer.decode(row[len(prompt) :])
            if row[: len(prompt)] == list(prompt) and rest.lstrip(" ").startswith(answer):
                return True
        return False
