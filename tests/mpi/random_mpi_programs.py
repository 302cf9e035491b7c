"""Runs seeded random programs on either library, and writes down all that each rank saw.

    random_mpi_programs.py mpi4py|pyc10d FOLDER SEED STEPS

All ranks draw the program from one generator. Each draws its data, and the form of each message
specification, from its own, so that one call takes the fast path on some ranks and not on others.
The numbers are small integers, so every order of summing gives the same bits.
"""

import array
import importlib
import random
import sys
from pathlib import Path

import numpy as np

MPI = importlib.import_module(f"{sys.argv[1]}.MPI")

NAMES = {
    **{"b": "SIGNED_CHAR", "h": "SHORT", "i": "INT", "l": "LONG", "B": "UNSIGNED_CHAR"},
    **{"H": "UNSIGNED_SHORT", "I": "UNSIGNED", "f": "FLOAT", "d": "DOUBLE", "g": "LONG_DOUBLE"},
    **{"F": "C_FLOAT_COMPLEX", "D": "C_DOUBLE_COMPLEX", "?": "C_BOOL"},
}
PAIRS = {"h": "SHORT_INT", "i": "TWOINT", "l": "LONG_INT", "f": "FLOAT_INT", "d": "DOUBLE_INT"}
OPS = {
    **dict.fromkeys(["SUM", "PROD"], "bhilBHIfdgFD"),
    **dict.fromkeys(["MIN", "MAX"], "bhilBHIfdg"),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], "bhilBHI"),
    **dict.fromkeys(["LAND", "LOR", "LXOR"], "bhilBHI??"),
    **dict.fromkeys(["MINLOC", "MAXLOC"], "".join(PAIRS)),
    "user": "l",
}


def compose(left, right, datatype):
    """Of maps x -> a x + b modulo 101, each stored as 101 a + b. It does not commute."""
    (a, b), (c, d) = (np.divmod(np.frombuffer(each, "l"), 101) for each in (left, right))
    np.frombuffer(right, "l")[:] = a * c % 101 * 101 + (b * c + d) % 101


class Program:
    def __init__(self, seed):
        self.shared, self.log = random.Random(seed), []
        self.own = random.Random(f"{seed} {MPI.COMM_WORLD.rank}")
        self.user_op = MPI.Op.Create(compose)
        self.use(MPI.COMM_WORLD)

    def use(self, comm):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size

    def note(self, *values):
        for each in values:
            if isinstance(each, MPI.Status):
                each = each.source, each.tag, each.count, each.Get_count(MPI.SHORT)
            elif isinstance(each, np.ndarray):
                # The sign of a zero depends on the order of a product, and adding 0 takes it off.
                each = (each + 0 if each.dtype.kind in "fc" else each).tolist()
            self.log[-1] += f" {each}"

    # ---- Arguments ----

    def pick_type(self, letters=tuple(NAMES), names=NAMES):
        letter = self.shared.choice(letters)
        self.datatype = getattr(MPI, names[letter])
        self.dtype = np.dtype([("v", letter), ("i", "i")] if names is PAIRS else letter, align=True)

    def pick_op(self):
        name = self.shared.choice(list(OPS))
        self.pick_type(OPS[name], PAIRS if name.endswith("LOC") else NAMES)
        self.note(name, self.dtype.str)
        return self.user_op if name == "user" else getattr(MPI, name)

    def count(self):
        return self.shared.choice([0, 1, 1, 2, 3, 5, 8, 40, 300] * 8 + [9000])

    def data(self, count):
        generator = np.random.default_rng(self.own.getrandbits(32))
        values = np.zeros(count, self.dtype)
        for field in [values[name] for name in self.dtype.names] if self.dtype.names else [values]:
            field[:] = generator.integers(0 if field.dtype.kind in "ub" else -2, 4, count)
        if self.dtype.kind == "c":
            values.imag = generator.integers(-1, 2, count)
        return values

    def spec(self, values, blocks=1):
        count, datatype = values.size // blocks, self.datatype
        forms = [
            [values, datatype],
            (values, count, datatype),
            [values, np.int64(count), datatype],
            [values, (count, 0), datatype],
            [values, None, None, datatype],
            [values.view("B"), datatype],
        ]
        if not self.dtype.names:
            forms += [values, values, values.data, [values, count], [values, self.dtype.char]]
            forms += [values.reshape(2, -1).T] if values.size % 2 == 0 else []
        return self.own.choice(forms)

    def uneven(self, counts):
        """An array, and a specification with those counts, perhaps with gaps and out of order."""
        has_gaps, starts, end = self.own.random() < 0.6, [0] * len(counts), 0
        order = self.own.sample(range(len(counts)), len(counts)) if has_gaps else range(len(counts))
        for index in order:
            starts[index] = end + has_gaps * self.own.randrange(3)
            end = starts[index] + counts[index]
        values, kind = self.data(end), self.own.choice([list, np.array, np.intc, array_of_ints])
        forms = [
            [values, kind(counts), kind(starts), self.datatype],
            [values, (tuple(counts), kind(starts)), self.datatype],
            [values, (kind(counts), tuple(starts))],
        ]
        forms += [[values, kind(counts)], [values, kind(counts), self.datatype]] * (not has_gaps)
        return values, self.own.choice(forms)

    def call(self, name, *arguments, **named):
        """In the blocking or the background form."""
        self.note(name)
        if self.shared.random() < 0.6:
            getattr(self.comm, name)(*arguments, **named)
            return
        request = getattr(self.comm, f"I{name.lower()}")(*arguments, **named)
        if self.own.random() < 0.7:
            request.Wait()
        while not request.Test():
            pass

    def maybe_in_place(self, spec, is_allowed=True):
        return MPI.IN_PLACE if self.shared.random() < 0.3 and is_allowed else spec

    # ---- Steps ----

    def step_reduce(self):
        op, count, root = self.pick_op(), self.count(), self.shared.randrange(self.size)
        name = self.shared.choice(["Allreduce", "Reduce", "Scan", "Exscan"])
        source, output = self.data(count), self.data(count)
        sendbuf = self.maybe_in_place(self.spec(source), name != "Reduce" or root == self.rank)
        self.call(
            name, sendbuf, self.spec(output), op=op, **{"root": root} if name == "Reduce" else {}
        )
        self.note(source, None if name == "Exscan" and self.rank == 0 else output)

    def step_reduce_scatter(self):
        op, is_even = self.pick_op(), self.shared.random() < 0.5
        counts = (
            [self.count() + 1] * self.size if is_even else [self.count() for _ in range(self.size)]
        )
        source, output = self.data(sum(counts)), self.data(counts[self.rank])
        sendbuf, recvbuf = self.spec(source, self.size if is_even else 1), self.spec(output)
        if self.maybe_in_place(None):
            sendbuf, recvbuf, output = MPI.IN_PLACE, sendbuf, source[: output.size]
        if is_even:
            self.call("Reduce_scatter_block", sendbuf, recvbuf, op)
        else:
            self.call("Reduce_scatter", sendbuf, recvbuf, counts, op)
        self.note(output)

    def step_bcast(self):
        self.pick_type()
        count, start = self.count(), self.own.randrange(3)
        values = self.data(start + count + 1)
        self.call("Bcast", [values, (count, start)], root=self.shared.randrange(self.size))
        self.note(values)

    def step_blocks(self):
        self.pick_type()
        name = self.shared.choice(["Gather", "Scatter", "Allgather"])
        is_uneven, root = self.shared.random() < 0.5, self.shared.randrange(self.size)
        if is_uneven:
            counts = [self.count() for _ in range(self.size)]
            whole, spread = self.uneven(counts)
        else:
            counts = [self.count()] * self.size
            spread = self.spec(whole := self.data(sum(counts)), self.size)
        has_whole, part = name == "Allgather" or root == self.rank, self.data(counts[self.rank])
        lone = self.spec(part) if part.size or has_whole else np.array([])  # of any dtype
        sides = [self.maybe_in_place(lone, has_whole), spread if has_whole else None]
        sides = sides[::-1] if name == "Scatter" else sides
        self.call(name + "v" * is_uneven, *sides, *[root] * (name != "Allgather"))
        self.note(whole, part)

    def step_alltoall(self):
        self.pick_type()
        if is_uneven := self.shared.random() < 0.5:
            counts = np.array([[self.count() for _ in range(self.size)] for _ in range(self.size)])
            source, sendbuf = self.uneven(counts[self.rank].tolist())
            output, recvbuf = self.uneven(counts[:, self.rank].tolist())
        else:
            source, output = map(self.data, [self.count() * self.size] * 2)
            sendbuf = self.maybe_in_place(self.spec(source, self.size))
            recvbuf = self.spec(output, self.size)
        self.call("Alltoall" + "v" * is_uneven, sendbuf, recvbuf)
        self.note(source, output)

    def step_transfers(self):
        """Several messages along one shift, taken by tag, by order, or after a probe."""
        self.pick_type()
        comm, distance = self.comm, self.shared.randrange(self.size)
        dest, source = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        sent = [(self.data(self.count()), self.shared.randrange(3)) for _ in range(3)]
        start = self.shared.choice([comm.Isend, comm.Isend, comm.Issend])
        sends = [start(self.spec(values), dest, tag) for values, tag in sent]
        waiting = [(values.size, tag) for values, tag in sent]
        while waiting:
            tag = self.own.choice([MPI.ANY_TAG, self.own.choice(waiting)[1]])
            waiting.remove(first := next(m for m in waiting if tag in (MPI.ANY_TAG, m[1])))
            pattern, status = (self.own.choice([source, MPI.ANY_SOURCE]), tag), MPI.Status()
            room, way = self.data(first[0] + self.own.randrange(3)), self.own.randrange(5)
            if way == 0:
                comm.Probe(*pattern, status)
            while way == 1 and not comm.Iprobe(*pattern, status=status):
                pass
            self.note(status)
            if way == 2:
                comm.Irecv(self.spec(room), *pattern).Wait(status)
            elif way == 3:
                comm.Mprobe(*pattern).Recv(self.spec(room), status)
            else:
                comm.Recv(self.spec(room), *pattern, status)
            self.note(status, room)
        MPI.Request.Waitall(sends)
        self.note(*map(bool, sends))
        comm.Barrier()  # or a receive from any source could take the next step's message

    def step_sendrecv(self):
        self.pick_type()
        dest = self.rank + 1 if self.rank + 1 < self.size else MPI.PROC_NULL
        source, status = self.rank - 1 if self.rank else MPI.PROC_NULL, MPI.Status()
        if self.shared.random() < 0.5:
            dest, source = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        values, room = map(self.data, [self.count()] * 2)
        if self.shared.random() < 0.5:
            self.comm.Sendrecv(self.spec(values), dest, 4, self.spec(room), source, status=status)
        else:
            self.comm.Sendrecv_replace(self.spec(values), dest, 5, source, 5, status)
        self.note(values, room, status, self.comm.sendrecv({"a": self.rank}, dest, source=source))

    def step_object_transfers(self):
        comm, others = self.comm, range(self.size)
        receives = [comm.irecv(bytearray(1 << 18), rank, 9) for rank in others]
        sends = [comm.isend([self.rank, "x" * 10 * self.count()], rank, tag=9) for rank in others]
        way, found, statuses = self.own.randrange(4), {}, []
        if way == 0:
            found = dict(enumerate(MPI.Request.waitall(receives, statuses)))
        while any(receives):
            if way == 1:
                found.update([MPI.Request.waitany(receives)])
            elif way == 2:
                found.update(zip(*MPI.Request.waitsome(receives), strict=True))
            elif (tested := MPI.Request.testany(receives))[1]:
                found[tested[0]] = tested[2]
        self.note(sorted(found.items()), *statuses, MPI.Request.waitall(sends))

    def step_objects(self):
        comm, root, own = self.comm, self.shared.randrange(self.size), self.own
        op, obj = self.shared.choice(
            [
                (MPI.SUM, own.uniform(-1, 1) * 10 ** own.randrange(9)),
                (MPI.SUM, [own.random()]),
                (MPI.PROD, own.randrange(2**70)),
                (MPI.MAX, str(own.random())),
                (MPI.MINLOC, (own.randrange(2), self.rank)),
                (MPI.MAXLOC, (own.randrange(2), -self.rank)),
                (MPI.LXOR, own.randrange(3)),
                (MPI.LAND, own.randrange(3)),
                (MPI.SUM, np.arange(self.count()) * own.randrange(9)),
                (lambda x, y: f"({x} {y})", self.rank),
            ]
        )
        self.note(comm.allreduce(obj, op), comm.reduce(obj, op=op, root=root))
        self.note(comm.scan(obj, op), comm.exscan(obj, op), comm.bcast(obj, root))
        rows = [(self.rank, rank, "y" * self.count()) for rank in range(self.size)]
        self.note(comm.alltoall(rows), comm.scatter(rows, root), comm.gather(rows, root))
        self.note(comm.allgather(rows[0]), comm.bcast(rows, root) is rows)

    def step_groups(self):
        whole = self.comm.Get_group()
        a, b = (
            whole.Incl(self.shared.sample(range(self.size), self.shared.randint(0, self.size)))
            for _ in range(2)
        )
        made = [combine(a, b) for combine in (a.Union, a.Intersection, a.Difference)]
        made += [whole.Range_incl([(self.size - 1, 0, -2)]), whole.Range_excl([(0, 0, 1)])]
        for group in made:
            self.note(group.size, group.rank, group.Translate_ranks(), group.Compare(a))
        self.note(whole.Translate_ranks(None, a))

    def step_new_communicator(self):
        """Some steps in it, which differ between its parts."""
        comm, way = self.comm, self.shared.randrange(5)
        ranks = self.shared.sample(range(self.size), self.shared.randint(1, self.size))
        if way == 0:
            made = comm.Split(self.own.choice([0, 0, 7, MPI.UNDEFINED]), self.own.randrange(-1, 2))
        elif way == 1:
            made = comm.Create(comm.group.Incl(ranks))
        elif way == 2:
            made = comm.Split_type(MPI.COMM_TYPE_SHARED, -self.rank)
        else:
            dims = MPI.Compute_dims(len(ranks), self.shared.randint(1, 3))
            periods = [self.shared.random() < 0.5 for _ in dims]
            kept = [self.shared.random() < 0.5 for _ in dims]
            if made := comm.Create_cart(dims, periods):
                self.note(made.topo, made.inedges, [made.Shift(0, d) for d in range(-2, 3)])
                self.note((part := made.Sub([True, *kept[1:]])).topo, part.group.Translate_ranks())
                part.Free()
                if not any(p and n < 3 for p, n in zip(periods, dims, strict=True)):
                    self.neighbors(made)  # MPIs disagree on the order of two edges to one rank
        outer, seed = self.shared, self.shared.random()
        if made:
            self.note(made.group.Translate_ranks(), made.Compare(comm), made.topology)
            self.shared = random.Random(seed)
            self.use(made)
            self.run(4, without="step_new_communicator")
            self.shared = outer
            self.use(comm)
            made.Free()

    def neighbors(self, grid):
        source = np.arange(2 * grid.outdegree) + 100 * grid.rank
        output, gathered = -np.ones_like(source), -np.ones_like(source)
        grid.Neighbor_alltoall(source, output)
        grid.Ineighbor_allgather(source[:2], gathered).Wait()
        self.note(output, gathered, grid.neighbor_alltoall(source[::2].tolist()))

    def run(self, count, without=""):
        steps = [name for name in dir(self) if name.startswith("step_") and name != without]
        for _ in range(count):
            self.log.append(name := self.shared.choice(steps + ["step_reduce"] * 3))
            getattr(self, name)()


def array_of_ints(numbers):
    return array.array("i", numbers)


def bad_calls():
    """What each raises. Every rank makes them, and none sends anything."""
    comm, a, group = MPI.COMM_WORLD, np.zeros(12), MPI.COMM_WORLD.group
    size, grid = comm.size, comm.Create_cart([comm.size])
    calls = [
        lambda: comm.Send(a, size),
        lambda: comm.Send(a, MPI.ANY_SOURCE),
        lambda: comm.Send(a, 0, -3),
        lambda: comm.Send(a, 0, 2**40),
        lambda: comm.Send(a, "0"),
        lambda: comm.Send(a),
        lambda: comm.send(1, size),
        lambda: comm.Recv(a, 0, -3),
        lambda: comm.Recv(a, 0, 0, 3),
        lambda: comm.Recv(b"abc", 0),
        lambda: comm.Irecv(a, -7),
        lambda: comm.Probe(size),
        lambda: comm.Isend(a[::2], 0),
        lambda: comm.Bcast(a, size),
        lambda: comm.Bcast(3),
        lambda: comm.Bcast(None),
        lambda: comm.Bcast([a]),
        lambda: comm.Bcast([3, MPI.INT]),
        lambda: comm.Bcast([a, "zz"]),
        lambda: comm.Bcast([a, 2.0, MPI.DOUBLE]),
        lambda: comm.Bcast([a, -1, MPI.DOUBLE]),
        lambda: comm.Bcast([a, (1, 13)]),
        lambda: comm.Bcast([None, 1, MPI.INT]),
        lambda: comm.Bcast([bytearray(3), MPI.INT]),
        lambda: comm.Bcast([a, MPI.DATATYPE_NULL]),
        lambda: comm.Bcast([a, 1, MPI.DATATYPE_NULL]),
        lambda: comm.Bcast(a.astype(">f8")),
        lambda: comm.Bcast(a.astype(object)),
        lambda: comm.Bcast(np.zeros(2, "i4,f8")),
        lambda: comm.Bcast(np.zeros(2, "S3")),
        lambda: comm.Allreduce(a, a),
        lambda: comm.Allreduce(a, np.zeros(5)),
        lambda: comm.Allreduce(a, a.astype("f")),
        lambda: comm.Allreduce(a, np.broadcast_to(a.copy(), 12)),
        lambda: comm.Allreduce(a, a.copy(), max),
        lambda: comm.Allreduce(a > 0, a > 0),
        lambda: comm.Allreduce(a + 1j, a + 1j, MPI.MAX),
        *(
            lambda op=op: comm.Allreduce(a, a.copy(), op)
            for op in (MPI.BAND, MPI.LOR, MPI.MINLOC, MPI.REPLACE, MPI.OP_NULL)
        ),
        lambda: comm.Allgather(a, np.zeros(12 * size + 1)),
        lambda: comm.Allgatherv(a, [np.zeros(12 * size), [12] * (size + 1)]),
        lambda: comm.Reduce_scatter(a, a.copy(), [1] * size),
        lambda: comm.alltoall([0] * (size + 1)),
        lambda: comm.bcast(1, size),
        lambda: comm.Split(-5),
        lambda: comm.Split_type(99),
        lambda: comm.Free(),
        lambda: comm.Create_cart([size + 1]),
        lambda: comm.Create_cart([size], [True, True]),
        lambda: grid.Get_cart_rank([size]),
        lambda: grid.Get_cart_rank([0, 0]),
        lambda: grid.Get_coords(-1),
        lambda: group.Incl([size]),
        lambda: group.Range_incl([(0, 0, 0)]),
        lambda: MPI.Cartcomm(comm),
        lambda: MPI.COMM_NULL.Get_rank(),
        lambda: MPI.COMM_NULL.Barrier(),
        lambda: MPI.GROUP_NULL.size,
        lambda: MPI.Compute_dims(7, [2, 0]),
        lambda: MPI.SUM.Free(),
        lambda: MPI.INT.Free(),
        lambda: MPI.Request().Cancel(),
        lambda: MPI.Request.Waitall([1]),
        lambda: MPI.Win.Allocate_shared(-1, comm=comm),
    ]
    for call in calls:
        try:
            outcome = call()
        except MPI.Exception as error:
            outcome = error.Get_error_class()
            outcome = [n for n in dir(MPI) if n.startswith("ERR_") and getattr(MPI, n) == outcome]
        except Exception as error:
            outcome = type(error).__name__
        yield f"the bad call on line {call.__code__.co_firstlineno}: {outcome}"


if __name__ == "__main__":
    folder, seed, steps = sys.argv[2:]
    program = Program(int(seed))
    program.run(int(steps))
    Path(folder, str(MPI.COMM_WORLD.rank)).write_text("\n".join([*program.log, *bad_calls()]))
