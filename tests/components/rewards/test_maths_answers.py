"""Answers in the styles of published maths datasets, each with completions that are right and that are wrong.

A row is `expected :: right || right :: wrong || wrong`. The rows were written for this test, not copied.
"""

# ruff: noqa: E501, RUF001 (a row is one line, and some hold Unicode signs)

import pytest

from pawl.components.rewards.maths.parts import vote_of
from tests.components.rewards.test_maths import reward

# What a box may hold.
BOXED = r"""
# MATH and DeepScaleR
\frac{3}{4} :: 0.75 || \dfrac34 || 3/4 || \frac{6}{8} || 75\% || ¾ || .75 :: \frac{4}{3} || 3 || 0.7 || 3, 4
-\frac{1}{3} :: \frac{-1}{3} || -0.333333 || -0.\overline{3} || −1/3 :: -0.33 || \frac13 || -0.333334
\frac{1}{300} :: 0.0033333 || 3.33333e-3 :: 0.0033
2\sqrt{3} :: \sqrt{12} || 2\sqrt3 || 2*sqrt(3) || 2√3 || 3.464102 || 2\sqrt{3} \approx 3.46 :: 3\sqrt{2} || 2 || 3.46
\frac{\pi}{6} :: \pi/6 || π/6 || pi/6 || 30^\circ :: \frac{\pi}{3} || 30
1\frac{1}{2} :: 1.5 || \frac32 || 1 1/2 || 1½ :: 0.5 || 5.5
-2\frac{1}{4} :: -2.25 || -\frac94 :: -1.75
10,\!080 :: 10080 || 10,080 || 10{,}080 || 10\,080 :: 10 || 80 || 10.08
\$18.90 :: 18.9 || \$18.90 || 18.90 \text{ dollars} || 1890 \text{ cents} :: 18 || 18.9 \text{ cents}
90^\circ :: 90 || 90° || 90^{\circ} || 90 \text{ degrees} || \frac{\pi}{2} :: 45^\circ || 9
(3, -1) :: \left( 3, -1 \right) || (3,-1) || x = 3, y = -1 || y=-1, x=3 || (x, y) = (3, -1) :: (-1, 3) || 3 || [3, -1]
\left( 3, \frac{\pi}{2} \right) :: (3, \pi/2) || (3.0, \frac\pi2) :: (3, \pi)
(1,200) :: (1, 200) :: 1200
(-\infty, 2] :: (-\infty,2] || x \le 2 || x \in (-\infty, 2] || (-∞, 2] :: (-\infty, 2) || 2 || x < 2
(-\infty, 1) \cup (3, \infty) :: (3,+\infty)\cup(-\infty,1) || x<1 \text{ or } x>3 :: (3, \infty) || (1, 3)
x \in [-2,7] :: [-2, 7] || -2 \le x \le 7 :: (-2, 7) || 7
1,-2 :: -2, 1 || x = 1 \text{ or } x = -2 || \{1, -2\} || x_1=-2, x_2=1 :: 1 || -2 || 1, -2, 3 || 1, 2
3, 5, 7 :: 7,5,3 || 3, 5 \text{ and } 7 :: 3, 5 || 357 || 15
120, 240 :: 120,240 || 240^\circ, 120^\circ :: 120 || 120240
1, 1, 2 :: 2, 1, 1 :: 1, 2 || 1, 2, 2
1 \pm \sqrt{19} :: 1+\sqrt{19}, 1-\sqrt{19} || 1 ± √19 :: 1+\sqrt{19}
\{1, 2\} :: \{2,1\} || 1, 2 :: \{1\} || \{1, 2, 3\}
6 - 5i :: -5i + 6 || 6-5\mathrm{i} :: 6 || 6 + 5i
x^2 + 2x + 1 :: (x+1)^2 || x²+2x+1 || x**2+2*x+1 :: x^2 + 1
y = 2x + 3 :: y=3+2x || 2x - y + 3 = 0 || 2x+3 || f(x) = 2x+3 :: y = 2x || 3 || x = 2y + 3
5x - 7y + 4 = 0 :: 5x+4=7y || 10x-14y+8=0 :: 0 || 5x-7y=0
x = 5 :: 5 || x=5 :: y = 5 || x = 6
\begin{pmatrix} 1/2 \\ -3 \end{pmatrix} :: \begin{pmatrix} 0.5 \\ -3 \end{pmatrix} :: \begin{pmatrix} -3 \\ 1/2 \end{pmatrix}
\text{Evelyn} :: Evelyn || \text{evelyn} :: \text{Carla}
\text{(C)} :: C || (C) || \textbf{(C)}\ 12 :: B || \text{(B)} || A, C
\textbf{(B) } 12 :: B || 12 :: C || 13
\text{no solution} :: \emptyset || No solution :: 0
\text{even} :: even :: odd || neve
52_8 :: 52_{8} :: 53_8
2^{100} :: 4^{50} || 1267650600228229401496703205376 :: 2^{100}+1
4t :: t \cdot 4 :: 4
2ab :: 2ba || 2 a b :: 2
2 \pi h :: 2h\pi :: 2\pi
3c :: c+2c :: 3
2abc :: 2cba :: 2
\cot x :: \frac{\cos x}{\sin x} :: \tan x
\log_2 3 :: \frac{\ln 3}{\ln 2} :: \log_3 2
0 :: 0.0 || -0 || \sin \pi || 1 - 1 :: 0.0000001 || 1e-30 || 10^{-80} || e^{-200}
\infty :: +\infty || ∞ :: -\infty || 0
3:4 :: 3 : 4 || \frac34 :: 4:3
\text{4:30 p.m.} :: 4:30 \text{ PM} || 4:30 :: 4:30 \text{ a.m.} || 2:15
# AIME and DAPO
025 :: 25 || 025 || 25.0 || m+n=25 || 20+5=25 :: 250 || 24, 25 || 25 \text{ or } 26 || 2.5 || 25 \text{ thousand}
100 :: 10^2 || 10² || 1e2 || 100, 100 :: 100,100 || 102
-7 :: -7.0 || - 7 :: 7
10000000000001 :: 10,000,000,000,001 :: 10^{13} || 1.0e13
# Minerva
2.5e12 :: 2.5 \times 10^{12} || 2500000000000 || 2.5E+12 || 25\cdot10^{11} || 2.5×10¹² || 2.5 x 10^12 || 2.5 \text{ trillion} :: 2.5 || 2.6e12 || 2.5e-12
1e-5 :: 0.00001 || 10^{-5} || 1e-05 || \frac{1}{100000} || 0.000\,01 :: 0.00002 || 0 || e-5
4.5e33 :: 4.5 \times 10^{33} \text{ erg/s} || 4.5\times10^{33}\,\mathrm{erg\,s^{-1}} :: 4.5 \times 10^{32}
6.6e-34 :: 6.6 \times 10^{-34} || 66\times 10^{-35} || \frac{6.6}{10^{34}} :: 6.7e-34 || 0 || \frac{6.7}{10^{34}}
0.0000002 :: 2e-7 || 2 \times 10^{-7} :: 0.0000004 || 0 || 0.00000021
2e-20 x :: 2 \times 10^{-20} x :: 3 \times 10^{-20} x
(1e-8, 2) :: (0.00000001, 2) :: (0.00000002, 2)
1.6 :: 1.60 || \frac85 || 1.6 \mathrm{~cm} || 1{,}6 || 1,6 :: 1.61 || 16
123456.78 :: 123,456.78 :: 123456.79
2e-1 :: 0.2 :: 2
0.0015 :: 1.5\mathrm{e}{-3} || 15\text{E}{-4} :: 1.5\mathrm{e}{-4} || 1.5\mathrm{e}^{-3} || 1.5\mathrm{e} - 3
[3, 8, 9] :: 3, 8, 9 || [3,8,9] :: 8, 3, 9 || 3, 8
[3, 8] :: [3, 8] || 3 \le x \le 8 :: 3, 8 || x = 3 \text{ or } x = 8 || (3, 8)
\frac{1}{2} m v^{2} :: 0.5mv^2 || \frac{m v^2}{2} :: \frac12 || mv^2
\sqrt{2 g h} :: \sqrt{2gh} :: \sqrt{2}
1-e^{-2 t} :: 1 - \exp(-2t) :: 1-e^{-2}
9.8 m/s^2 :: 9.8 || 9.8\ \text{m/s}^2 || 9.8 \mathrm{m\,s^{-2}} || 980 \text{ cm/s}^2 :: 2 || 9.8 \text{ kg}
# OlympiadBench and Gaokao
$3$,$8$ :: 3, 8 || 8,3 || 3 \text{ and } 8 || 3，8 || 3或8 :: 3 || 8 || 3.8 || 3, 8, 9
$1$,$200$ :: 1, 200 :: 1200
$4$ or $7$ :: 4, 7 || 7 \text{ or } 4 :: 7 || 4
$(1,2)$, $(3,4)$ :: (3,4), (1,2) || \{(1,2),(3,4)\} :: (1,2) || (2,1), (4,3)
$x=1$, $y=2$ :: y=2, x=1 || 1, 2 || (1, 2) :: x=2, y=1 || 2, 1 || 1
$\frac{1}{2}$; $\sqrt{3}$ :: 0.5, \sqrt3 :: \sqrt{3}
(1) $3$; (2) $8$ :: 3, 8 || (1)\ 3; (2)\ 8 :: 8, 3 || 8
$f(x)=x+1$ for all $x$ :: f(x) = 1 + x || x+1 :: x
$n=2k$, where $k$ is an integer :: n = 2k :: k
all integers $n \geq 3$ :: n \ge 3 :: 3 || n \ge 4
maximum 5, minimum 2 :: 5, 2 || \text{minimum } 2, \text{maximum } 5 :: 2 || 2, 5
$ 12 $ :: 12 :: 1
$$2^{n}-1$$ :: 2^n - 1 :: 2^n
\(a\) and \(2a\) :: 2a, a :: a
$\{x \mid x > 1\}$ :: (1, +\infty) || x>1 :: [1, \infty)
$\pm 2$ :: 2, -2 || -2 \text{ or } 2 :: 2
ABD :: A, B, D || ABD :: AB || A, B
$60^{\circ}$ or $120^{\circ}$ :: 60, 120 :: 60^\circ
１２ :: 12 || １２ || ١٢ || 12个 :: 1 || 2
３．５ :: 3.5 :: 35
3万 :: 30000 :: 3
$(1,8,19), (2,7,13)$ :: (2, 7, 13), (1, 8, 19) :: (1, 8, 19) || (8, 1, 19), (2, 7, 13)
$(-\infty, 0) \cup\{1\}$ :: \{1\} \cup (-\infty, 0) :: (-\infty, 0) || (-\infty, 0] \cup \{1\}
$\frac{1}{2 n+2}$ :: \frac{1}{2(n+1)} :: \frac{1}{2n}
$\binom{2n}{n}$ :: \binom{2 n}{n} || \frac{(2n)!}{n! n!} :: \binom{n}{2}
$\left\lceil\log _{2} n\right\rceil$ :: \lceil \log_2 n \rceil :: \log_2 n
$\left\lfloor\frac{n}{2}\right\rfloor+1$ :: 1 + \lfloor n/2 \rfloor :: \frac{n}{2}+1
$f(x)=0$, $f(x)=2 x$ :: f(x) = 2x \text{ or } f(x) = 0 :: f(x)=2x
$\{x|-2\leq x < 1\}$ :: [-2, 1) || -2 \le x < 1 :: (-2, 1)
$a_{n}=2^{n-1}$ :: 2^{n-1} || a_n = \frac{2^n}{2} :: 2^n
$\frac{x^2}{4}+y^2=1$ :: x^2+4y^2=4 :: 1 || x^2+y^2=1
$k \geq 2$ :: k \ge 2 || 2 \le k || [2, \infty) :: k > 2 || 2
$m=3$ or $m=-\frac{1}{2}$ :: -0.5, 3 :: 3
$2$ and $3$ and $5$ :: 2, 3, 5 :: 2, 3
$1, 2$, or $4$ :: 1, 2, 4 :: 1, 2 || 4
$\angle A = 30^\circ$ :: 30 :: 60
$\frac{\sqrt{3}}{2}$. :: \frac{\sqrt3}{2} || \sin 60^\circ || \cos\frac{\pi}{6} :: \sqrt3
$5$ cm, $12$ cm :: 12, 5 || 5 \text{ cm}, 12 \text{ cm} :: 12
$\frac{3}{4}$ hours :: 0.75 || 45 \text{ minutes} :: 45
$1.5 \times 10^{3}$ kg :: 1500 || 1500 \text{ kg} :: 1.5
$3.0 \times 10^{8} \mathrm{~m} / \mathrm{s}$ :: 3e8 || 300000 \text{ km/s} :: 3e7
$12 \mathrm{~N}$ :: 12 || 12 N :: 12 \text{ J}
$25 \%$ :: 25 || 0.25 :: 2.5
$2.5$ million :: 2500000 :: 25
\$5 and \$8 :: 5, 8 :: 8
$5, $8 :: 8, 5 :: 5.8
$5 or $8 :: 8, 5 :: 8
Yes, 12 :: \text{yes}, 12 :: \text{no}, 12
2\sin x :: \sin x + \sin x :: 2
2 \sec x :: \frac{2}{\cos x} :: 2
30 sec :: 30 || 0.5 \text{ min} :: 3
2e :: 2 e || e \cdot 2 :: 2
3e+2 :: 300 :: 3
i :: \sqrt{-1} :: -i || 1
2i :: 2 i || \sqrt{-4} :: 2
5th :: 5 || 5^{\text{th}} :: 6
-\frac{1}{2}, \frac{1}{2} :: \pm\frac12 :: \frac12
1, -1 :: \pm 1 :: 1, 1
# Money, percent, units and grouping
$\$ 65$ :: 65 || \$65 || 65.00 || 65 \text{ dollars} :: 6 || 650
$65 :: 65 || \$65 :: 66
-$5 :: -5 || -\$5 || \$-5 :: 5
$1,200.50 :: 1200.5 || \$1{,}200.50 || 1 200.50 || 1.200,50 :: 1200 || 1.2
€1.200,50 :: 1200.5 :: 1.2
£3 :: 3 || \pounds 3 :: 4
Rs. 1,20,000 :: 120000 || 120,000 :: 20000
$1.5 million :: 1500000 || 1.5 \text{ million} || 1.5\times10^6 :: 1.5 \text{ billion}
1 200 000 :: 1200000 || 1,200,000 || 1.200.000 || 1'200'000 || 1_200_000 || 1\ 200\ 000 || 1.2e6 :: 1200 || 200
1200 :: 1,200 || 1 200 || 1,200.00 :: 1.200 || 1, 200
1.2 :: 1.200 :: 1,200
25% :: 25 || 0.25 || 25\% || \frac14 || 25 \text{ percent} :: 0.25\% || 2.5 || 2500
12.5\% :: 12.5 || 0.125 || 12\frac12\% :: 12 || 1.25
33\frac{1}{3}\% :: \frac13 || \frac{100}{3}\% :: 33\%
35 $cm^{2}$ :: 35 || 35 \text{ cm}^2 || 35 cm² || 35 \text{ square centimeters} || 3500 \text{ mm}^2 :: cm^{2} || 2 || 35 \text{ m}^2 || 35 \text{ cm}
$35 \mathrm{~cm}^{2}$ :: 35 || 35\,\mathrm{cm^2} :: 70
5 m :: 5 || 5m || 5 \text{ meters} || 500 \text{ cm} :: 5 \text{ cm} || 5 \text{ kg} || 500
60 km/h :: 60 || 60 \text{ kilometers per hour} || 60 kph :: 60 \text{ mph}
2 hours 30 minutes :: 2.5 \text{ hours} || 150 \text{ minutes} :: 2 || 30
36\pi \text{ cubic units} :: 36\pi || 36 \pi \text{ units}^3 :: 36
5 square units :: 5 :: 25
3 apples and 4 pears :: 3, 4 :: 4
3 km north :: 3 \text{ km} :: 3 \text{ km south}
25 °C :: 25 || 25^\circ\text{C} :: 25^\circ \text{F}
5 :: five || 5 \text{ cm} || 5 \text{ apples} :: 5x || 5 \text{ or more} || 5 \text{ squared} || x > 5 || 5! || \pm 5
-1.6e-19 :: -1.6\times10^{-19}\,C || -1.6 \times 10^{-19} \text{ C} :: -1.6\times10^{-18}\,C
20 kWh :: 20 || 20 \text{ kWh} || 20000 \text{ Wh} :: 20 \text{ kW}
8 $\mu$m :: 8 || 8\,\mu\text{m} || 8 μm || 8000 \text{ nm} :: 8 \text{ mm}
10 k\Omega :: 10 || 10\,\text{k}\Omega || 10000 \Omega :: 10 \Omega
16 GB :: 16 || 16 \text{ GB} :: 16 \text{ MB}
3 Sv :: 3 \text{ Sv} :: 4 \text{ Sv}
9 (apples) :: 9 || 9 \text{ apples} :: 8
12(cm) :: 12 || 120 \text{ mm} :: 12 \text{ m}
$45k :: 45000 || US\$45,000 :: 4500
$3.2M :: 3200000 || \$3.2 \text{ million} :: 3200
$15 per hour :: 15 || \$15/\text{hr} || 15 \text{ dollars per hour} :: 15 \text{ dollars per day}
np.arcsin(10/13) :: \arcsin\frac{10}{13} :: 13
# Systems, and decorated boxes
$a=1$ and $b=2$ :: a=1 \quad b=2 || \begin{cases} a=1 \\ b=2 \end{cases} || \begin{aligned} b&=2 \\ a&=1 \end{aligned} :: \begin{cases} a=2 \\ b=1 \end{cases}
$\left\{\begin{array}{l}x=1 \\ y=2\end{array}\right.$ :: x=1, y=2 || (1, 2) :: x=1 || x=2, y=1
20 :: \color{red}{20} || \underline{20} || \bm{20} || \text{The answer is } 20 || \text{twenty} :: \color{red}{2}
# NuminaMath's worked solutions
So $a = \boxed{3}$. For the second part, adding gives $b = \boxed{8}$. :: 3, 8 :: 8 || 3
First $\boxed{3}$, then $\boxed{8}$. In all: $\boxed{3, 8}$ :: 8, 3 :: 8
It is $\boxed{\frac12}$, that is, $\boxed{0.5}$. :: 1/2 :: 2
The roots are $3$ and $8$. :: 3, 8 :: 8
The area is 35 cm^2. :: 35 :: 2
The answer is $\$ 65$. :: 65 :: 6
['12'] :: 12 :: 1
["$\\frac{1}{2}$", "3"] :: 3, 0.5 :: 3
['\frac{1}{2}'] :: 0.5 :: 2
"""

# Whole completions.
WRITTEN = r"""
18 :: \boxed{18} or \boxed{18.0} || \boxed{18}\n\nSo \boxed{18} || \boxed{\boxed{18}} || Maybe \boxed{17}? Wait, \boxed{18} :: \boxed{17} or \boxed{18} || \boxed{17}, \boxed{18} || \boxed{17}\n\boxed{18} || $\boxed{18}$ or 19 || It is \boxed{17}, or maybe it is \boxed{18}
18 :: The answer is 18, and 3 are left over. || Out of 20, 18 remain. || So a = 3, b = 18. || 一共有18个苹果。 || 答案是１８。 :: It is 17 or 18. || It is 16, 17, 18. || The answer is 18 and 19. || The answer is $18$ or $19$. || The answer is 18 (or 19). || The answer is 18. Or maybe 19.
18 :: Answer: $18$ || #### 18 dollars || **Answer: 18** || The answer is **18** eggs. || It is 18 in total. :: #### 18 or 19 || #### 17\n#### 18 || <answer>17</answer><answer>18</answer> || The answer is 17 or the answer is 18. || The answer is 18 eggs or 19 eggs. || The answer is either 17 or 18.
12 :: <think>11?</think>\boxed{12} :: <think>\nIt may be \boxed{12}, but wait || <think>Try 11. No. Try 12
3, 8 :: \boxed{3} and \boxed{8} || $x = \boxed{8}$ or $x = \boxed{3}$ || The answers are 3 and 8. || The answer is $3$, $8$. || So x = 3 or x = 8. || First \boxed{3}. The second part takes more work, and gives \boxed{8}. || #### 3 and 8 :: \boxed{8} || The answer is 3. || \boxed{3}, \boxed{8}, \boxed{9}
x=2, y=2 :: x = \boxed{2}, y = \boxed{2} || So x = 2 and y = 2. :: x = \boxed{2}, y = \boxed{3} || \boxed{2}
\frac{1}{3} :: \boxed{\frac13} or 0.33 || So it is \frac{1}{3} of the cake. :: \boxed{\frac13} or 0.5
1e-05 :: The answer is 0.00001 || The answer is 1e-05 || We get 1 x 10^-5 metres. || It comes to 1×10⁻⁵. :: The answer is 5 || It comes to 1e-06.
1.20E+03 :: The answer is 1200 || It costs 1 200 euros. || It costs $1,200. :: The answer is 3 || The answer is 200
3.5 :: Die Antwort ist 3,5. || It takes 3 1/2 hours. :: The answer is 5
1500000 :: The answer is 1.5 million. || It costs $1.5 million in all. :: The answer is 1.5.
0.25 :: The answer is 25%. || It is 25 percent of them. || \boxed{25}\% :: The answer is 25.
2 hours :: The answer is 2 hours or 120 minutes. || It takes 120 minutes. :: The answer is 2 minutes.
35 cm^2 :: The area is 35 cm^2. || The answer is 35 $cm^{2}$. || The area is $35$ square cm. :: The answer is 35 m^2.
-3 :: 结果是-3 || It is -$3 in all. :: It is 5-3
no solution :: The answer is no solution. || <answer>No solution</answer> :: The answer is one solution.
B :: The answer is B. || The answer is (B). || Answer: B) 12 :: The answer is C. || The answer is A or B.
7 :: She eats 84/12 = 7 dozen eggs. || She earns $7/hour. || \boxed{\$7/\text{pizza}} :: It is 7 million. || \boxed{7/x}
60 :: She saved 0.60 or 60%. || That is $30 + $30 or $60. || It costs $60/kg. :: It is **59** or **60**. || So 30 + 29 = 59 or 60.
2.5e12 :: The answer is 2.5 × 10^12 J. || {"answer": 2.5e12} :: The answer is 2.5 × 10^11 J.
0.75 :: The answer is 3/4 m. || {"answer": "\\frac{3}{4}", "confidence": 0.9} || \boxed 0.75 :: {"answer": "1", "confidence": 0.75}
3:45 pm :: They arrive at 3:45 PM. :: They arrive at 3:45 am. || The answer is 45.
"""


def cases(table, frame):
    for line in table.strip().splitlines():
        if not line.startswith("# "):
            expected, *sides = line.split(" :: ")
            right, wrong = ([frame(text) for text in side.split(" || ")] for side in sides)
            yield pytest.param(expected, right, wrong, id=expected)


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [*cases(BOXED, lambda text: f"So $\\boxed{{{text}}}$."), *cases(WRITTEN, lambda text: text.replace(r"\n", "\n"))],
)
def test_right_answers_earn_1_and_wrong_ones_0(expected, right, wrong):
    missed = [text for text in right if not reward(text, expected)]
    assert (missed, [text for text in wrong if reward(text, expected)]) == ([], [])


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (["12"], "12", "1"),
        ([12], "12", "1"),
        (["$3$", "$8$"], "8, 3", "8"),
        ([1, 200], "1, 200", "1200"),
        (["0.5", "1/2"], r"\frac12", "2"),
        ([[1, 2], [3, 4]], "(3, 4), (1, 2)", "(2, 1), (3, 4)"),
        (27.0, "27", "270"),
        (1.125, r"\frac98", "1125"),
        (1e-7, "10^{-7}", "2e-7"),
        (1e22, "10^{22}", "10^{22}+1"),
        (0.1 + 0.2, "0.3", "0.30001"),
        (0.10000000149011612, "0.1", "0.100001"),  # 0.1 in float32.
        (1 / 3, r"\frac13", "0.333"),
        (True, r"\text{True}", "False"),
        ("1\N{NO-BREAK SPACE}200", "1\N{NARROW NO-BREAK SPACE}200", "200"),
        ("3\n8", "3, 8", "8"),
    ],
)
def test_lists_and_json_numbers_are_answers(expected, right, wrong):
    assert (reward(f"\\boxed{{{right}}}", expected), reward(f"\\boxed{{{wrong}}}", expected)) == (1, 0)


def test_spellings_of_one_answer_vote_together():
    alike = [
        ["0.5", "1/2", r"\dfrac{2}{4}", "x = .50", "5e-1"],
        ["-0.5", r"-\frac12"],
        ["1,200", "1200.0"],
        ["3, 8", "8 or 3"],
    ]
    alike += [["x + 1", "x+1"], ["9 9"], ["99"], ["1/0"], ["9^{9^{9^9}}"], ["x=1, y=2"], ["x=2, y=1"]]
    votes = [set(map(vote_of, spellings)) for spellings in alike]
    assert list(map(len, votes)) == [1] * len(alike)
    assert len(set.union(*votes)) == len(alike)
    assert not vote_of("")
