"""Serve GPT-2 over HTTP on loopback, as an example for checkpace bench-serve.

GET /health says that it is ready. POST /generate takes {"prompt": "...", "max_tokens": 8}.
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

# The example in docs/bench-serve.md splits the cold start at the two lines that are printed.
print("libraries imported")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--model", help="A folder or a hub's name. Default: seeded random weights.")
parser.add_argument("--layers", type=int, default=12, help="The depth of the random model.")
flags = parser.parse_args()

if flags.model:
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    encode, decode = tokenizer.encode, tokenizer.decode
    model = AutoModelForCausalLM.from_pretrained(flags.model)
    # Weights that are still mapped from their file would not be in a snapshot.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
else:
    torch.manual_seed(0)
    # With no tokenizer, each byte is a token, and the answer is a list of numbers.
    encode, decode = lambda text: list(text.encode()), str
    model = GPT2LMHeadModel(GPT2Config(n_layer=flags.layers))
model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
print(f"weights loaded: {model.num_parameters():,} parameters")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = torch.tensor([encode(request["prompt"])], device=model.device)
            limit = int(request.get("max_tokens", 8))
            tokens = model.generate(prompt, max_new_tokens=limit, do_sample=False, pad_token_id=0)
        except Exception as error:
            return self.reply(400, {"error": repr(error)})
        return self.reply(200, {"text": decode(tokens[0, prompt.shape[1] :].tolist())})

    def reply(self, status, answer):
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", flags.port), Handler).serve_forever()
