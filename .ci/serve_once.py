"""`python serve_once.py MODEL`: start the installed server, get one completion, and stop it."""

import json
import re
import subprocess
import sys
import urllib.request

command = [sys.executable, "-m", "torch_bridge", "serve", sys.argv[1], "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="")
            if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                break
        else:
            sys.exit("the server did not start")
        body = json.dumps({"prompt": "The ", "max_tokens": 4, "ignore_eos": True}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url[0]}/v1/completions", body, headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 4
    finally:
        server.terminate()
sys.exit(server.returncode)
