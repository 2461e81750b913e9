import signal
from contextlib import closing

from tests.servers.base import HOST, Server, end, free_port, need_module, program
from tests.servers.postgres import PASSWORD, USER


class Redis(Server):
    """It keeps nothing on disk, so a restart wipes it."""

    def prepare(self):
        need_module("redis", "redis")

    def url(self):
        return f"redis://:{PASSWORD}@{HOST}:{self.port}/0"

    def command(self):
        options = "--bind", HOST, "--port", self.port, "--save", "", "--requirepass", PASSWORD
        return [program("redis-server", "redis-server"), *options]

    def client(self):
        import redis

        return redis.Redis.from_url(self.url())

    def greet(self):
        with self.client() as client:
            client.ping()

    def wipe(self, *queues):
        with self.client() as client:
            client.flushall()

    def depth(self, queue):
        with self.client() as client:
            return client.llen(f"dramatiq:{queue}")

    def inject(self, queue, body):
        name = f"raw-{free_port()}"
        with self.client() as client:
            client.hset(f"dramatiq:{queue}.msgs", name, body)
            client.rpush(f"dramatiq:{queue}", name)


class RabbitMQ(Server):
    """It gives up on a consumer that has not acknowledged a message for `ACK_TIMEOUT_S`."""

    ACK_TIMEOUT_S = 1
    _epmd = None

    def prepare(self):
        need_module("pika", "rabbitmq")
        # Debian's /usr/sbin/rabbitmq-server is a wrapper that insists on the system's own instance.
        self._program = program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = {HOST}:{self.port}\ndefault_user = {USER}\ndefault_pass = {PASSWORD}\n"
            f"consumer_timeout = {self.ACK_TIMEOUT_S * 1000}\ndisk_free_limit.absolute = 1MB\n"
        )
        self.environment = {
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": f"rabbit{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "-kernel inet_dist_use_interface {127,0,0,1} -rabbit channel_tick_interval 200"
            ),
        }
        # Erlang would start its port mapper as a daemon, which nobody would stop.
        self._epmd = self.launch([program("epmd", "rabbitmq-server")])

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        if self._epmd is not None:
            end(self._epmd, signal.SIGKILL)
        super().__exit__()

    def url(self):
        return f"amqp://{USER}:{PASSWORD}@{HOST}:{self.port}/%2F"

    def command(self):
        return [self._program]

    def connect(self):
        import pika

        return closing(pika.BlockingConnection(pika.URLParameters(self.url())))

    def greet(self):
        with self.connect():
            pass

    def wipe(self, *queues):
        with self.connect() as connection:
            for queue in queues:
                connection.channel().queue_delete(queue)

    def depth(self, queue):
        import pika

        with self.connect() as connection:
            try:
                return connection.channel().queue_declare(queue, passive=True).method.message_count
            except pika.exceptions.ChannelClosedByBroker:
                return 0

    def inject(self, queue, body):
        with self.connect() as connection:
            connection.channel().basic_publish("", queue, body)
