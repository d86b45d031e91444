"""openpi's websocket protocol, as the server and the client both need it."""
