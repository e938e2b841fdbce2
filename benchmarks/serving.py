"""Tokens a second from `tercet serve`, through the openai client: one client, then several at once.

python benchmarks/serving.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import openai

SUBJECTS = ["bees", "Rome", "rain", "chess", "bread", "trains", "sleep", "Mars"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--port", default="8000")
    flags = parser.parse_args()
    command = [sys.executable, "-m", "tercet", "serve", "--model", flags.model, "--port", flags.port]
    api, numbers = openai.OpenAI(base_url=f"http://127.0.0.1:{flags.port}/v1", api_key="none"), count()

    def client(stream):
        """Two requests in turn. Returns the tokens that it got."""
        tokens = 0
        for number in (next(numbers), next(numbers)):
            messages = [{"role": "user", "content": f"Write {number + 300} words about {SUBJECTS[number % 8]}."}]
            options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            answer = api.chat.completions.create(
                model="", messages=messages, max_tokens=flags.tokens, seed=0, **options
            )
            tokens += (list(answer)[-1] if stream else answer).usage.completion_tokens
        return tokens

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            print(server.stderr.readline(), end="")
            client(stream=False)
            for stream in (False, True):
                for clients in flags.clients:
                    started = time.perf_counter()
                    with ThreadPoolExecutor(clients) as pool:
                        tokens = sum(pool.map(client, [stream] * clients))
                    print(f"{clients} clients, {stream=}: {tokens / (time.perf_counter() - started):.0f} tokens/s")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
