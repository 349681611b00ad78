"""Any language model that can be scored, as logits for tokens."""

from quantlab.runtime.model import Model
from quantlab.tasks.decoding.checks import check_causal, open_decoder
from quantlab.tasks.decoding.decoder import Decoder
from quantlab.tasks.decoding.find import find_interface
from quantlab.tasks.names import Names
