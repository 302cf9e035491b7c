"""The predefined datatypes. The package takes all the public names here."""

from pyc10d.MPI.datatypes import Datatype as _Datatype
from pyc10d.MPI.datatypes import _define, _pair, _typedict

DATATYPE_NULL = _Datatype()

BYTE = _define("BYTE", "B")
PACKED = _define("PACKED", "B")
CHAR = _define("CHAR", "b", "c")
WCHAR = _define("WCHAR", "I", "U1")
C_BOOL = BOOL = _define("C_BOOL", "?")
SIGNED_CHAR = _define("SIGNED_CHAR", "b")
SHORT = SIGNED_SHORT = _define("SHORT", "h")
INT = SIGNED_INT = _define("INT", "i")
LONG = SIGNED_LONG = _define("LONG", "l")
LONG_LONG = SIGNED_LONG_LONG = _define("LONG_LONG", "q")
UNSIGNED_CHAR = _define("UNSIGNED_CHAR", "B")
UNSIGNED_SHORT = _define("UNSIGNED_SHORT", "H")
UNSIGNED = UNSIGNED_INT = _define("UNSIGNED", "I")
UNSIGNED_LONG = _define("UNSIGNED_LONG", "L")
UNSIGNED_LONG_LONG = _define("UNSIGNED_LONG_LONG", "Q")
FLOAT16_T = _define("FLOAT16_T", "e")
FLOAT = FLOAT32_T = _define("FLOAT", "f")
DOUBLE = FLOAT64_T = _define("DOUBLE", "d")
LONG_DOUBLE = _define("LONG_DOUBLE", "g")
C_COMPLEX = C_FLOAT_COMPLEX = _define("C_COMPLEX", "F")
C_DOUBLE_COMPLEX = _define("C_DOUBLE_COMPLEX", "D")
C_LONG_DOUBLE_COMPLEX = _define("C_LONG_DOUBLE_COMPLEX", "G")

INT8_T = SINT8_T = _define("INT8_T", "i1")
INT16_T = SINT16_T = _define("INT16_T", "i2")
INT32_T = SINT32_T = _define("INT32_T", "i4")
INT64_T = SINT64_T = _define("INT64_T", "i8")
UINT8_T = _define("UINT8_T", "u1")
UINT16_T = _define("UINT16_T", "u2")
UINT32_T = _define("UINT32_T", "u4")
UINT64_T = _define("UINT64_T", "u8")
AINT = _define("AINT", "p")
COUNT = _define("COUNT", "i8")
OFFSET = _define("OFFSET", "i8")

CXX_BOOL = _define("CXX_BOOL", "?")
CXX_FLOAT_COMPLEX = _define("CXX_FLOAT_COMPLEX", "F")
CXX_DOUBLE_COMPLEX = _define("CXX_DOUBLE_COMPLEX", "D")
CXX_LONG_DOUBLE_COMPLEX = _define("CXX_LONG_DOUBLE_COMPLEX", "G")

CHARACTER = _define("CHARACTER", "b", "c")
LOGICAL = F_BOOL = _define("LOGICAL", "i")
LOGICAL1 = _define("LOGICAL1", "?")
LOGICAL2 = _define("LOGICAL2", "i2")
LOGICAL4 = _define("LOGICAL4", "i4")
LOGICAL8 = _define("LOGICAL8", "i8")
INTEGER = F_INT = _define("INTEGER", "i")
INTEGER1 = _define("INTEGER1", "i1")
INTEGER2 = _define("INTEGER2", "i2")
INTEGER4 = _define("INTEGER4", "i4")
INTEGER8 = _define("INTEGER8", "i8")
REAL = F_FLOAT = _define("REAL", "f")
REAL4 = _define("REAL4", "f4")
REAL8 = _define("REAL8", "f8")
DOUBLE_PRECISION = F_DOUBLE = _define("DOUBLE_PRECISION", "d")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _define("COMPLEX", "F")
COMPLEX8 = _define("COMPLEX8", "c8")
COMPLEX16 = _define("COMPLEX16", "c16")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _define("DOUBLE_COMPLEX", "D")

SHORT_INT = _pair("SHORT_INT", "h")
INT_INT = TWOINT = _pair("INT_INT", "i")
LONG_INT = _pair("LONG_INT", "l")
FLOAT_INT = _pair("FLOAT_INT", "f")
DOUBLE_INT = _pair("DOUBLE_INT", "d")
LONG_DOUBLE_INT = _pair("LONG_DOUBLE_INT", "g")

_typedict |= {
    each.typechar: each
    for each in (
        *(C_BOOL, CHAR, WCHAR, SIGNED_CHAR, SHORT, INT, LONG, LONG_LONG, UNSIGNED_CHAR),
        *(UNSIGNED_SHORT, UNSIGNED, UNSIGNED_LONG, UNSIGNED_LONG_LONG, FLOAT16_T, FLOAT, DOUBLE),
        *(LONG_DOUBLE, C_COMPLEX, C_DOUBLE_COMPLEX, C_LONG_DOUBLE_COMPLEX),
    )
}
_typedict |= {each.typestr: each for each in _typedict.values()}
_typedict |= {
    each.typestr: each
    for each in (INT8_T, INT16_T, INT32_T, INT64_T, UINT8_T, UINT16_T, UINT32_T, UINT64_T)
}
_typedict |= {f"Z{letter.lower()}": _typedict[letter] for letter in "FDG"}
_typedict |= {"p": AINT, "n": AINT, "u": WCHAR, "w": WCHAR}
del _typedict["U"]  # strings of any length have that letter
