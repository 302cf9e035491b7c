"""mpi4py's `MPI` module, on pyc10d: `from pyc10d import MPI`.

The names and their meanings are those of mpi4py 4. The first use of a communicator joins the job.
"""

import typing as _typing

from pyc10d._native import mpi as _mpi
from pyc10d.MPI import exceptions as _exceptions
from pyc10d.MPI import requests as _requests
from pyc10d.MPI.absent import BSEND_OVERHEAD as BSEND_OVERHEAD
from pyc10d.MPI.absent import Attach_buffer as Attach_buffer
from pyc10d.MPI.absent import Detach_buffer as Detach_buffer
from pyc10d.MPI.absent import Distgraphcomm as Distgraphcomm
from pyc10d.MPI.absent import File as File
from pyc10d.MPI.absent import Get_address as Get_address
from pyc10d.MPI.absent import Graphcomm as Graphcomm
from pyc10d.MPI.absent import Grequest as Grequest
from pyc10d.MPI.absent import Intercomm as Intercomm
from pyc10d.MPI.absent import Lookup_name as Lookup_name
from pyc10d.MPI.absent import Open_port as Open_port
from pyc10d.MPI.absent import Prequest as Prequest
from pyc10d.MPI.absent import Session as Session
from pyc10d.MPI.absent import _addressof as _addressof
from pyc10d.MPI.absent import _handleof as _handleof
from pyc10d.MPI.absent import _sizeof as _sizeof
from pyc10d.MPI.absent import pickle as pickle
from pyc10d.MPI.communicators import COMM_NULL as COMM_NULL
from pyc10d.MPI.communicators import COMM_SELF as COMM_SELF
from pyc10d.MPI.communicators import COMM_WORLD as COMM_WORLD
from pyc10d.MPI.communicators import ERRORS_ABORT as ERRORS_ABORT
from pyc10d.MPI.communicators import ERRORS_ARE_FATAL as ERRORS_ARE_FATAL
from pyc10d.MPI.communicators import ERRORS_RETURN as ERRORS_RETURN
from pyc10d.MPI.communicators import Cartcomm as Cartcomm
from pyc10d.MPI.communicators import Comm as Comm
from pyc10d.MPI.communicators import Errhandler as Errhandler
from pyc10d.MPI.communicators import Intracomm as Intracomm
from pyc10d.MPI.communicators import Topocomm as Topocomm
from pyc10d.MPI.constants import *  # noqa: F403
from pyc10d.MPI.datatypes import Datatype as Datatype
from pyc10d.MPI.datatypes import _typedict as _typedict
from pyc10d.MPI.exceptions import Exception as Exception
from pyc10d.MPI.exceptions import Get_error_class as Get_error_class
from pyc10d.MPI.exceptions import Get_error_string as Get_error_string
from pyc10d.MPI.grids import Compute_dims as Compute_dims
from pyc10d.MPI.groups import GROUP_EMPTY as GROUP_EMPTY
from pyc10d.MPI.groups import GROUP_NULL as GROUP_NULL
from pyc10d.MPI.groups import Group as Group
from pyc10d.MPI.handles import INFO_ENV as INFO_ENV
from pyc10d.MPI.handles import INFO_NULL as INFO_NULL
from pyc10d.MPI.handles import Info as Info
from pyc10d.MPI.messages import IN_PLACE as IN_PLACE
from pyc10d.MPI.messages import Alloc_mem as Alloc_mem
from pyc10d.MPI.messages import Free_mem as Free_mem
from pyc10d.MPI.messages import buffer as buffer
from pyc10d.MPI.ops import BAND as BAND
from pyc10d.MPI.ops import BOR as BOR
from pyc10d.MPI.ops import BXOR as BXOR
from pyc10d.MPI.ops import LAND as LAND
from pyc10d.MPI.ops import LOR as LOR
from pyc10d.MPI.ops import LXOR as LXOR
from pyc10d.MPI.ops import MAX as MAX
from pyc10d.MPI.ops import MAXLOC as MAXLOC
from pyc10d.MPI.ops import MIN as MIN
from pyc10d.MPI.ops import MINLOC as MINLOC
from pyc10d.MPI.ops import NO_OP as NO_OP
from pyc10d.MPI.ops import OP_NULL as OP_NULL
from pyc10d.MPI.ops import PROD as PROD
from pyc10d.MPI.ops import REPLACE as REPLACE
from pyc10d.MPI.ops import SUM as SUM
from pyc10d.MPI.ops import Op as Op
from pyc10d.MPI.predefined import *  # noqa: F403
from pyc10d.MPI.requests import REQUEST_NULL as REQUEST_NULL
from pyc10d.MPI.requests import Request as Request
from pyc10d.MPI.requests import Status as Status
from pyc10d.MPI.runtime import Finalize as Finalize
from pyc10d.MPI.runtime import Get_library_version as Get_library_version
from pyc10d.MPI.runtime import Get_processor_name as Get_processor_name
from pyc10d.MPI.runtime import Get_version as Get_version
from pyc10d.MPI.runtime import Init as Init
from pyc10d.MPI.runtime import Init_thread as Init_thread
from pyc10d.MPI.runtime import Is_finalized as Is_finalized
from pyc10d.MPI.runtime import Is_initialized as Is_initialized
from pyc10d.MPI.runtime import Is_thread_main as Is_thread_main
from pyc10d.MPI.runtime import Query_thread as Query_thread
from pyc10d.MPI.runtime import Wtick as Wtick
from pyc10d.MPI.runtime import Wtime as Wtime
from pyc10d.MPI.runtime import get_vendor as get_vendor
from pyc10d.MPI.transfers import MESSAGE_NO_PROC as MESSAGE_NO_PROC
from pyc10d.MPI.transfers import MESSAGE_NULL as MESSAGE_NULL
from pyc10d.MPI.transfers import Message as Message
from pyc10d.MPI.windows import WIN_NULL as WIN_NULL
from pyc10d.MPI.windows import Win as Win

memory = buffer

if not _typing.TYPE_CHECKING:  # `import *` must not bring in this package's modules
    __all__ = [n for n in dir() if n[0].isupper() or n in ("buffer", "memory", "get_vendor")]

_mpi.configure(
    request_type=Request,
    status_type=Status,
    datatype_type=Datatype,
    op_type=Op,
    datatypes=_typedict,
    in_place=IN_PLACE,
    with_proc_null=_requests.WITH_PROC_NULL,
    check_received=_requests.check_received,
    translate=_exceptions.translate,
)
