"""Loopback HTTP and RTSP servers that drop, stall and end their connections as they are told."""

import contextlib
import re
import socket
import socketserver
import struct
import threading


@contextlib.contextmanager
def serving(answer):
    """Calls `answer(peer)` for each connection to the host that it gives."""
    over = threading.Event()

    class Peer(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                answer(self)

        def read_request(self):
            return b"".join(
                iter(lambda: self.rfile.readline().rstrip(b"\r\n") + b"|", b"|")
            ).decode()

        def send(self, data):
            self.wfile.write(data.encode() if isinstance(data, str) else data)

        def stall(self):
            over.wait(60)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Peer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            over.set()
            server.shutdown()


def http(peer, data, framing, *, stop=None, request=None):
    """Sends `data`, up to the byte `stop`, framed by "ranges", "length", "chunks" or "close"."""
    asked = re.search(r"Range: bytes=(\d+)", request or peer.read_request())
    framing = "length" if framing == "ranges" and not asked else framing
    start = int(asked[1]) if framing == "ranges" else 0
    head = {
        "ranges": f"206 Partial\r\nContent-Range: bytes {start}-{len(data) - 1}/{len(data)}",
        "length": f"200 OK\r\nContent-Length: {len(data)}",
        "chunks": "200 OK\r\nTransfer-Encoding: chunked",
        "close": "200 OK",
    }[framing]
    body = data[start:stop]
    if framing == "chunks":
        body = b"%x\r\n%s\r\n" % (len(body), body) + b"0\r\n\r\n" * (stop is None)
    peer.send(f"HTTP/1.1 {head}\r\nConnection: close\r\n\r\n".encode() + body)


def rtsp(peer, h264, ending, *, transport="TCP"):
    """Plays H.264 at 10 frames a second, then says "bye", does a "drop" or does a "stall".

    As behind NAT, a TCP server agrees to UDP, but nothing arrives. A UDP server refuses TCP.
    """
    port = None
    while request := peer.read_request():
        status, headers, body = "200 OK", "Session: 1\r\n", ""
        if request.startswith("DESCRIBE"):
            body = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
        elif request.startswith("SETUP"):
            asked = re.search(r"Transport: ([^|]*)", request)[1]
            headers += f"Transport: {asked}\r\n"
            port = re.search(r"client_port=(\d+)", asked)
            if transport == "UDP" and not port:
                status = "461 Unsupported Transport"
        number = re.search(r"CSeq: \d+", request)[0]
        peer.send(f"RTSP/1.0 {status}\r\n{number}\r\n{headers}")
        peer.send(f"Content-Length: {len(body)}\r\n\r\n{body}")
        if request.startswith("PLAY"):
            break

    def send(channel, data):
        if not port:
            peer.send(struct.pack(">cBH", b"$", channel, len(data)) + data)
        elif transport == "UDP":
            with socket.socket(type=socket.SOCK_DGRAM) as udp:
                udp.sendto(data, ("127.0.0.1", int(port[1]) + channel))

    stamp = 2**32 - 20_000  # RTP's clock is about to wrap around.
    for index, unit in enumerate(re.split(b"\0?\0\0\1", h264)[1:]):
        is_frame = unit[0] & 31 in (1, 5)
        send(0, struct.pack(">BBHII", 128, 96 + 128 * is_frame, index, stamp % 2**32, 7) + unit)
        stamp += 9000 * is_frame
    if ending == "bye":
        threading.Event().wait(0.3 if port else 0)  # Over UDP it could overtake the frames.
        send(1, struct.pack(">BBHIBBHI", 128, 201, 1, 7, 129, 203, 1, 7))
    if ending == "stall" or port:
        peer.stall()
