"""nginx, as a proxy that serves an application under a prefix and strips that prefix."""

import socket

from tests.servers.base import HOST, Server, program

_CONFIGURATION = """
daemon off;
master_process off;
pid pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen {host}:{port};
        location / {{ return 404; }}
        location /sagas/ {{
            rewrite ^ $request_uri;
            rewrite ^/sagas(/.*) $1 break;
            proxy_pass {upstream}$uri;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_read_timeout 130s;
        }}
    }}
}}
"""


class Nginx(Server):
    """`root` leads to `upstream`, which is told nothing of the prefix."""

    def __init__(self, upstream):
        self._program = program("nginx", "nginx-light")
        super().__init__()
        self._upstream = upstream
        self.root = f"http://{HOST}:{self.port}/sagas"

    def prepare(self):
        text = _CONFIGURATION.format(host=HOST, port=self.port, upstream=self._upstream)
        (self.folder / "nginx.conf").write_text(text, encoding="utf-8")

    def command(self):
        return [self._program, "-p", str(self.folder), "-c", "nginx.conf", "-e", "stderr"]

    def greet(self):
        socket.create_connection((HOST, self.port)).close()
