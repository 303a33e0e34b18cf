"""The tasks, by the name that a config gives. Each is one file, and nothing else tests its name."""

from jaxtrain.tasks.classification import Classification
from jaxtrain.tasks.custom import Custom
from jaxtrain.tasks.embedding import Embedding
from jaxtrain.tasks.language_modelling import CausalLM, MaskedLM
from jaxtrain.tasks.preference import Preference
from jaxtrain.tasks.question_answering import QuestionAnswering
from jaxtrain.tasks.regression import Regression
from jaxtrain.tasks.seq2seq import Seq2Seq
from jaxtrain.tasks.speech_recognition import SpeechRecognition
from jaxtrain.tasks.task import Task
from jaxtrain.tasks.token_classification import TokenClassification

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "token_classification": TokenClassification,
    "question_answering": QuestionAnswering,
    "causal_lm": CausalLM,
    "masked_lm": MaskedLM,
    "preference": Preference,
    "seq2seq": Seq2Seq,
    "speech_recognition": SpeechRecognition,
    "embedding": Embedding,
    "custom": Custom,
}
