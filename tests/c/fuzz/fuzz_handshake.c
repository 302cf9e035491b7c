/* Either end of a real connection meets a peer, with or without the key, whose messages are damaged
 * and arrive in pieces. The two are joined by a socket pair. */
#include "fuzz.h"
#include "wireup/establish.h"

#include <sys/socket.h>
#include <unistd.h>

enum { RANKS = 3, SELF = 1, PEER = 2 };

typedef struct {
    script input;
    pyc_context *context;
    pyc_connection *connection;
    int fd; /* the peer's end */
    uint8_t key[PYC_KEY_BYTES];
    pyc_handshake handshake;
    bool is_honest; /* the peer has the key, and nothing was damaged */
} opponent;

static void deliver(opponent *peer, const void *part, size_t bytes) {
    uint8_t sent[sizeof(pyc_handshake)];
    memcpy(sent, part, bytes);
    /* Damage flips bits, so that what a script does is the same for any nonces. */
    uint8_t flips[sizeof sent] = {0};
    damage(&peer->input, flips, bytes);
    for (size_t i = 0; i < bytes; i++) {
        sent[i] ^= flips[i];
        peer->is_honest &= !flips[i];
    }
    for (size_t done = 0, piece; done < bytes; done += piece) {
        uint8_t choice = take_byte(&peer->input);
        piece = choice ? PYC_MIN(choice, bytes - done) : bytes - done;
        CHECK_EQUAL(send(peer->fd, sent + done, piece, MSG_NOSIGNAL), piece);
        pyc_establish_serve(peer->context, peer->connection);
    }
}

static bool fetch(opponent *peer, void *part, size_t bytes) {
    return recv(peer->fd, part, bytes, 0) == (ssize_t)bytes;
}

static void play_dialer(opponent *peer) {
    pyc_handshake *handshake = &peer->handshake;
    pyc_handshake_greet(&peer->connection->handshake);
    handshake->greeting = peer->connection->handshake.greeting;
    const pyc_purpose proper = {.from_id = PEER + 1,
                                .to_id = SELF + 1,
                                .scope = OFFLINE_GROUP_ID,
                                .from_index = PEER,
                                .channel = PYC_CHANNEL_P2P};
    pyc_purpose purpose = proper;
    damage(&peer->input, &purpose, sizeof purpose);
    pyc_handshake_request(handshake, peer->key, purpose);
    deliver(peer, &handshake->request, sizeof handshake->request);

    CHECK(fetch(peer, &handshake->verdict, sizeof handshake->verdict));
    if (peer->connection->state == PYC_ESTABLISHED) {
        pyc_connection_key key = peer->connection->key;
        CHECK(peer->is_honest && purpose.to_id == proper.to_id);
        CHECK(key.peer >= 0 && key.peer < RANKS && key.peer != SELF);
        CHECK(purpose.from_id == (uint64_t)key.peer + 1 && key.channel < PYC_CHANNEL_COUNT);
        CHECK_EQUAL(pyc_handshake_proven_answer(handshake, peer->key), PYC_ACCEPTED);
    } else {
        CHECK(!peer->is_honest || memcmp(&purpose, &proper, sizeof proper) != 0);
        /* A stranger gets nothing to test guesses of the key against. */
        CHECK(memcmp(&handshake->verdict, &(pyc_verdict){0}, sizeof handshake->verdict) == 0);
    }
}

static void play_listener(opponent *peer) {
    pyc_handshake *handshake = &peer->handshake;
    pyc_connection_set_state(peer->context, peer->connection, PYC_AWAITING_GREETING);
    pyc_connection_set_key(peer->context, peer->connection,
                           (pyc_connection_key){OFFLINE_GROUP_ID, PEER, PYC_CHANNEL_SETUP, 0});
    pyc_handshake_greet(handshake);
    deliver(peer, &handshake->greeting, sizeof handshake->greeting);
    pyc_answer answer = (pyc_answer)(take_byte(&peer->input) % 4);
    if (fetch(peer, &handshake->request, sizeof handshake->request)) {
        pyc_handshake_answer(handshake, peer->key, answer);
        deliver(peer, &handshake->verdict, sizeof handshake->verdict);
    }
    CHECK_EQUAL(peer->connection->state == PYC_ESTABLISHED,
                peer->is_honest && answer == PYC_ACCEPTED);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    pyc_group *group = offline_group_create(SELF, RANKS, NULL);
    int fds[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    opponent peer = {.input = {data, size}, .context = group->team.context, .fd = fds[1]};
    CHECK((peer.connection = pyc_connection_add(peer.context, PYC_AWAITING_REQUEST, true, fds[0])));
    uint8_t choice = take_byte(&peer.input);
    peer.is_honest = choice / 2 % 4 != 3;
    peer.key[0] = !peer.is_honest; /* the context's is all zeros */

    pyc_context_lock(peer.context);
    (choice % 2 ? play_listener : play_dialer)(&peer);
    pyc_context_unlock(peer.context);
    offline_group_free(group);
    close(peer.fd);
    return 0;
}
